//! libFuzzer's way in to [`tideline_fuzz::snapshot`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    tideline_fuzz::snapshot::check(input);
});
