//! libFuzzer's way in to [`tideline_fuzz::raft`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    tideline_fuzz::raft::check(input);
});
