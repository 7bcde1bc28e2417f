//! Damaged input gives an error or some value, and never a panic.

use std::io::ErrorKind;

use rand::Rng;
use rand::rngs::StdRng;
use tideline_codec::key;
use tideline_codec::mvcc::{LockRecord, Write};
use tideline_codec::read_index::{Reply, Request};
use tideline_codec::row::RowFormat;

use crate::recordings::snapshot_files;
use crate::samples::{self, decoder, for_seeds, read_locks, read_sst};

const SST_FOOTER_BYTES: usize = 53;

fn damage(rng: &mut StdRng, valid: &[u8]) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    // Lengths and offsets gather at the two ends.
    let near = rng.random_range(0..bytes.len().min(64));
    let at = [near, bytes.len() - 1 - near, rng.random_range(0..bytes.len())][rng.random_range(0..3)];
    match rng.random_range(0..6) {
        0 => bytes.truncate(at),
        1 => drop(bytes.remove(at)),
        2 => drop(bytes.splice(at..at, [0xff; 9].into_iter().take(rng.random_range(1..10)))),
        3 => bytes[at] = rng.random(),
        _ => bytes[at] ^= 1 << rng.random_range(0..8),
    }
    bytes
}

#[test]
fn a_damaged_row_is_taken_whole_or_leaves_no_trace() {
    for_seeds(300, |rng| {
        let (table, arrays) = samples::table(rng, 8);
        let format = if rng.random() { RowFormat::V1 } else { RowFormat::V2 };
        let (mut tried, mut spared) = (decoder(&table), decoder(&table));
        for (handle, value) in samples::encode_rows(&table, &arrays, format) {
            for _ in 0..6 {
                let damaged_handle = if rng.random_bool(0.3) { damage(rng, &handle) } else { handle.clone() };
                let damaged_value = damage(rng, &value);
                if tried.push(&damaged_handle, &damaged_value).is_ok() {
                    spared.push(&damaged_handle, &damaged_value).unwrap();
                }
            }
        }
        assert!(tried.len() < 48, "no damage was noticed");
        for (tried, spared) in tried.finish().iter().zip(spared.finish()) {
            tried.values.to_data().validate_full().unwrap();
            assert_eq!((&tried.values, &tried.absent), (&spared.values, &spared.absent));
        }
    });
}

#[test]
fn a_damaged_record_that_parses_can_be_written_again() {
    for_seeds(5000, |rng| {
        let value = samples::bytes(rng, 60);
        let write = samples::write(rng, &value).encode();
        if let Ok(write) = Write::parse(&damage(rng, &write)) {
            assert_eq!(Write::parse(&write.encode()), Ok(write));
        }
        let lock = samples::lock(rng, &value);
        let record = if rng.random() {
            LockRecord::Exclusive(lock)
        } else {
            LockRecord::Shared { flags: 1, locks: vec![lock] }
        };
        if let Ok(record) = LockRecord::parse(&damage(rng, &record.encode())) {
            assert_eq!(LockRecord::parse(&record.encode()).as_ref(), Ok(&record));
        }
        let encoded = damage(rng, &key::encode(&value));
        assert!(key::decode(&encoded).ok().is_none_or(|raw| key::encode(&raw) == encoded));
        let locked = tideline_proto::kvrpcpb::LockInfo { key: value.into(), ..Default::default() };
        let context =
            damage(rng, &Reply { id: [7; 16], locked: Some(locked), no_memory_lock_ts: Some(1) }.encode());
        if let (Ok(reply), Ok(request)) = (Reply::parse(&context), Request::parse(&context)) {
            assert_eq!(reply.id, request.id);
        }
    });
}

#[test]
fn a_lock_file_that_is_cut_short_or_overlong_is_refused() {
    for_seeds(300, |rng| {
        let file = samples::write_locks(&samples::sorted_pairs(rng, 5));
        assert!(read_locks(&file[..rng.random_range(0..file.len())]).is_err());
        assert!(read_locks(&[&file[..], &[0]].concat()).is_err());
        assert!(
            read_locks(&damage(rng, &file)).err().is_none_or(|error| error.kind() == ErrorKind::InvalidData)
        );
    });
}

#[test]
fn a_damaged_sst_file_never_gives_other_entries() {
    let (_, real) = snapshot_files("01b-snapshot-format5").pop().unwrap();
    let ours = samples::write_sst(&read_sst(&real).unwrap());
    for file in [real, ours] {
        let entries = read_sst(&file).unwrap();
        for_seeds(300, |rng| match read_sst(&damage(rng, &file)) {
            Ok(read) => assert!(read == entries),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidData),
        });
    }
}

#[test]
fn an_index_cannot_list_more_blocks_than_its_file_could_hold() {
    let entry = |key: &[u8], value: &[u8]| [&[0, key.len() as u8, value.len() as u8], key, value].concat();
    let open = |blocks: usize| {
        let mut file = vec![0; 5];
        // Each gets one restart and an empty trailer, and is found by its offset and size.
        let mut append = |entries: Vec<u8>| {
            let handle = [file.len() as u8, entries.len() as u8 + 8];
            file.extend([&entries[..], &[0, 0, 0, 0, 1, 0, 0, 0], &[0; 5]].concat());
            handle
        };
        let properties = append(entry(b"rocksdb.index.value.is.delta.encoded", &[1]));
        // The first block is empty, and each of the others is 60 bytes longer than the one before.
        let growing = [[0, 0, 0, 0].into(), [1, 0, 120].repeat(blocks - 1)].concat();
        let handles = [entry(b"rocksdb.properties", &properties), growing].map(append);
        let mut footer = [&[0], handles.as_flattened()].concat();
        footer.resize(41, 0);
        file.extend([&footer[..], &5_u32.to_le_bytes(), &0x88e2_41b7_85f4_cff7_u64.to_le_bytes()].concat());
        tideline_codec::sst::Reader::open(std::io::Cursor::new(file)).map(drop)
    };
    open(1).unwrap();
    assert!(open(30).unwrap_err().to_string().contains("passes the file's end"));
}

#[test]
fn damage_that_no_checksum_catches_is_still_no_panic() {
    let (_, real) = snapshot_files("01b-snapshot-format5").pop().unwrap();
    let ours = samples::write_sst(&read_sst(&real).unwrap()[..40].to_vec());
    for (mut file, seeds) in [(real, 300), (ours, 3000)] {
        let checksum_type = file.len() - SST_FOOTER_BYTES;
        file[checksum_type] = 0;
        for_seeds(seeds, |rng| match read_sst(&damage(rng, &file)) {
            Ok(read) => assert!(read.is_sorted_by(|left, right| left.0 < right.0)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidData),
        });
    }
}
