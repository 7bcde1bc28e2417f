//! libFuzzer's way in to [`tideline_fuzz::rows`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    tideline_fuzz::rows::check(input);
});
