//! libFuzzer's way in to [`tideline_fuzz::sst`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    tideline_fuzz::sst::check(input);
});
