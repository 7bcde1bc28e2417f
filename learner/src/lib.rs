//! The Raft learner: region life, apply, schema sync and gated snapshots.
