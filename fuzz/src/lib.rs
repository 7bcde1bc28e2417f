//! What the fuzz targets do with their bytes, and the seeds that they start from.
//!
//! Each module's `check` feeds one input to a decoder. It panics if the decoder does, or if what was decoded
//! breaks a rule of the format, and otherwise says whether the input was accepted. Each module's `seeds` cuts
//! inputs out of a [`Recording`] of a real TiKV.

#[allow(dead_code, reason = "the learner's own tests use the rest")]
#[path = "../../learner/tests/simulation/disks.rs"]
mod disks;
#[allow(dead_code, reason = "the learner's own tests use the rest")]
#[path = "../../learner/tests/simulation/environment.rs"]
mod environment;
#[allow(dead_code, reason = "the learner's own tests use the rest")]
#[path = "../../learner/tests/machine/harness.rs"]
mod harness;
pub mod mvcc;
pub mod raft;
mod recording;
mod replica;
pub mod rows;
pub mod snapshot;
pub mod sst;

pub use recording::Recording;

/// One decoder under test.
pub struct Target {
    /// As `fuzz/run` takes it.
    pub name: &'static str,
    /// Runs one input, and says whether it was accepted.
    pub check: fn(&[u8]) -> bool,
    seeds: fn(&Recording) -> Vec<Vec<u8>>,
}

/// libFuzzer is slow on long inputs, and `fuzz/run` makes none longer than this.
const MAX_INPUT_BYTES: usize = 16 << 10;
/// Most of a recording's records are alike.
const MAX_SEEDS_PER_RECORDING: usize = 64;

/// Every target.
pub const TARGETS: [Target; 5] = [
    Target { name: "sst", check: sst::check, seeds: sst::seeds },
    Target { name: "snapshot", check: snapshot::check, seeds: snapshot::seeds },
    Target { name: "mvcc", check: mvcc::check, seeds: mvcc::seeds },
    Target { name: "rows", check: rows::check, seeds: rows::seeds },
    Target { name: "raft", check: raft::check, seeds: raft::seeds },
];

impl Target {
    /// Inputs from all over one recording.
    pub fn seeds(&self, recording: &Recording) -> Vec<Vec<u8>> {
        let mut seeds = (self.seeds)(recording);
        seeds.retain(|seed| seed.len() <= MAX_INPUT_BYTES);
        let step = seeds.len().div_ceil(MAX_SEEDS_PER_RECORDING).max(1);
        seeds.into_iter().step_by(step).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A target that turns its seeds away at the door would run for ever and test nothing.
    #[test]
    fn each_target_accepts_most_of_its_seeds_and_not_noise() {
        let recordings =
            ["01b-snapshot-format5", "02a-transactions", "03a-split-merge"].map(Recording::named);
        for target in TARGETS {
            let seeds: Vec<_> = recordings.iter().flat_map(|recording| target.seeds(recording)).collect();
            let accepted = seeds.iter().filter(|seed| (target.check)(seed)).count();
            assert!(2 * accepted > seeds.len(), "{}: {accepted} of {}", target.name, seeds.len());
            assert!(!(target.check)(b"\xff\xff\xff"), "{}", target.name);
        }
    }
}
