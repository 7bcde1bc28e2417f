//! The input is a snapshot's header, its lock file and the entries of its SST files.
//!
//! The SST files are built here, so that changes reach what reads their entries; [`crate::sst`] has the rest.

use std::collections::BTreeMap;

use prost::Message;
use tideline_proto::raft_serverpb::RaftMessage;

use crate::{Recording, replica, sst};

/// How many entries of each column family a seed has.
const SEED_ENTRIES: usize = 6;

#[derive(Clone, PartialEq, Message)]
struct Input {
    #[prost(message, required, tag = 1)]
    first: RaftMessage,
    #[prost(message, repeated, tag = 2)]
    values: Vec<Pair>,
    #[prost(bytes = "vec", tag = 3)]
    lock_file: Vec<u8>,
    #[prost(message, repeated, tag = 4)]
    writes: Vec<Pair>,
}

#[derive(Clone, PartialEq, Message)]
struct Pair {
    #[prost(bytes = "vec", tag = 1)]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    value: Vec<u8>,
}

/// Checks, stages and installs the snapshot. One that is taken must also survive a restart.
pub fn check(input: &[u8]) -> bool {
    let Ok(Input { first, values, lock_file, writes }) = Input::decode(input) else { return false };
    let file = |pairs: Vec<Pair>| match pairs.is_empty() {
        true => Vec::new(),
        false => sst::write(pairs.iter().map(|pair| (&pair.key, &pair.value)).collect::<BTreeMap<_, _>>()),
    };
    let mut learner = replica::start(&first);
    replica::send_snapshot(&mut learner, first, [file(values), lock_file, file(writes)])
        && learner.restart().machine.region_count() == 1
}

pub(crate) fn seeds(recording: &Recording) -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (first, files) in recording.snapshots() {
        let mut whole = Input { first: replica::without_sizes(first), ..Input::default() };
        for (family, file) in files {
            let pairs = match family.as_str() {
                "default" => &mut whole.values,
                "write" => &mut whole.writes,
                _ => {
                    whole.lock_file = file.to_vec();
                    continue;
                }
            };
            sst::for_each(file, |key, value| pairs.push(Pair { key: key.into(), value: value.into() }))
                .unwrap();
        }
        let Input { first, values, lock_file, writes } = whole;
        for writes in writes.chunks(SEED_ENTRIES) {
            let near = values.iter().skip_while(|value| value.key < writes[0].key).take(SEED_ENTRIES);
            let values = near.filter(|value| value.value.len() < 1024).cloned().collect();
            let (first, lock_file, writes) = (first.clone(), lock_file.clone(), writes.to_vec());
            seeds.push(Input { first, values, lock_file, writes }.encode_to_vec());
        }
    }
    seeds
}
