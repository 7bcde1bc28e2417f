//! libFuzzer's way in to [`tideline_fuzz::mvcc`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    tideline_fuzz::mvcc::check(input);
});
