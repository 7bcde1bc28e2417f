//! Damaged files, bad input, and the life of files on a real disk.

use std::sync::Arc;

use arrow::array::{Decimal128Array, Float64Array, Int32Array};
use arrow::buffer::BooleanBuffer;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use tideline_columnar::*;
use tideline_safets::Timestamp;

use crate::harness::{Harness, Manifest, TABLE, drain, spec};
use crate::rows::{INTEGER, batch};
use crate::scans::{between, numbers};

/// A stable file, a delta file and a mark file.
fn flushed() -> Harness {
    let mut harness = Harness::with_packs_of(16);
    harness.load(&HandleRange::all(), numbers(0..40, 1));
    harness.apply(numbers(5..8, 2));
    harness.checkpoint();
    harness
}

fn rewrite(files: &MemoryFiles, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = files.read_at(name, 0, files.size(name).unwrap() as usize).unwrap().to_vec();
    change(&mut bytes);
    let mut writer = files.create(name).unwrap();
    writer.append(&bytes).unwrap();
    writer.sync().unwrap();
}

#[test]
fn a_flipped_bit_is_an_error_that_names_the_file_or_is_never_read() {
    let mut harness = flushed();
    let expected = harness.scan(&spec(INTEGER, 2)).unwrap().0;
    assert_eq!(harness.file_names().len(), 3);
    for name in harness.file_names() {
        let mut noticed = 0;
        for offset in (0..harness.files.size(&name).unwrap() as usize).step_by(13) {
            rewrite(&harness.files.memory, &name, |bytes| bytes[offset] ^= 1);
            harness = harness.restart();
            match harness.scan(&spec(INTEGER, 2)) {
                Ok((rows, _)) => assert_eq!(rows, expected),
                Err(Error::Damaged { file, .. }) if file == name => noticed += 1,
                Err(other) => panic!("{other}"),
            }
            rewrite(&harness.files.memory, &name, |bytes| bytes[offset] ^= 1);
        }
        assert!(noticed > 0, "{name}");
    }
}

#[test]
fn a_lost_file_stops_only_its_own_range_until_that_is_replaced() {
    for is_truncated in [false, true] {
        let mut harness = flushed();
        let name = harness.file_names().remove(0);
        harness.load(&between(100, 200), numbers(100..110, 1));
        harness.checkpoint();
        match is_truncated {
            true => rewrite(&harness.files.memory, &name, |bytes| bytes.truncate(bytes.len() / 2)),
            false => harness.files.remove(&name).unwrap(),
        }
        let mut harness = harness.restart();
        harness.apply(numbers(0..105, 3));
        harness.checkpoint();
        while harness.store.compact(&|_| Timestamp(0)).unwrap() {}

        let error = harness.scan(&spec(INTEGER, 3)).unwrap_err();
        assert!(error.to_string().starts_with(&format!("file {name} is damaged")), "{error}");
        let elsewhere = scan::ScanSpec { range: between(100, 200), ..spec(INTEGER, 3) };
        assert_eq!(harness.scan(&elsewhere).unwrap().0.len(), 10);
        harness.load(&HandleRange { start: Vec::new(), end: between(0, 100).end }, numbers(0..50, 3));
        assert_eq!(harness.scan(&spec(INTEGER, 3)).unwrap().0.len(), 60);
    }
}

#[test]
fn a_manifest_that_cannot_be_read_leaves_the_files_alone() {
    let harness = flushed();
    let (key, value) = harness.manifest.0.clone().pop_first().unwrap();
    let newer =
        String::from_utf8(value.clone()).unwrap().replace("\"format\":1", "\"format\":2").into_bytes();
    for entry in [(key.clone(), newer), (key, b"{".to_vec()), (vec![1], value)] {
        let opened = Store::open(harness.files.clone(), [entry], Config::default());
        assert!(matches!(opened, Err(Error::Manifest(_))));
        assert_eq!(harness.file_names().len(), 3);
    }
}

#[test]
fn malformed_versions_are_refused_whole() {
    let harness = Harness::with_packs_of(8);
    harness.apply(numbers(0..1, 1));
    let faults: [fn(&mut Versions); 7] = [
        |versions| versions.commit_ts.push(Timestamp(1)),
        |versions| versions.columns.push(versions.columns[0].clone()),
        |versions| versions.columns[0].values = versions.columns[0].values.slice(0, 0),
        |versions| versions.columns[0].absent = Some(BooleanBuffer::new_set(1)),
        |versions| versions.columns[0].values = Arc::new(Int32Array::from(vec![1])),
        |versions| versions.columns[0].values = Arc::new(Float64Array::from(vec![1.0])),
        |versions| {
            let values = Arc::new(Decimal128Array::from(vec![1000]).with_precision_and_scale(3, 0).unwrap());
            versions.columns.push(Column { id: ColumnId(50), values, absent: None });
        },
    ];
    for fault in faults {
        let mut versions = batch(&Vec::from_iter(numbers(1..2, 1)));
        fault(&mut versions);
        assert!(matches!(harness.store.apply(TABLE, versions), Err(Error::Invalid(_))));
    }
    assert_eq!(harness.scan(&spec(INTEGER, 1)).unwrap().0.len(), 1);
    assert!(
        Store::open(Arc::new(MemoryFiles::new()), [], Config { pack_rows: 0, ..Config::default() }).is_err()
    );
}

#[test]
fn a_stager_that_fails_or_is_dropped_leaves_no_file() {
    let harness = Harness::with_packs_of(4);
    let hundred = || {
        let mut stager = harness.store.stage(TABLE);
        stager.push(batch(&Vec::from_iter(numbers(0..100, 1)))).unwrap();
        assert!(!harness.file_names().is_empty());
        stager
    };
    drop((hundred(), hundred().finish().unwrap()));
    let mut unsorted = hundred();
    assert!(matches!(unsorted.push(batch(&Vec::from_iter(numbers(99..100, 2)))), Err(Error::Invalid(_))));
    assert!(unsorted.finish().is_err());
    assert!(harness.file_names().is_empty());
}

#[test]
fn files_on_disk_are_parquet_and_last_as_long_as_a_view_needs_them() {
    let directory = tempfile::tempdir().unwrap();
    let files = Arc::new(DiskFiles::open(directory.path()).unwrap());
    let open =
        |manifest: &Manifest| Store::open(files.clone(), manifest.0.clone(), Config::default()).unwrap();
    let mut manifest = Manifest::default();
    let store = open(&manifest);
    store.apply(TABLE, batch(&Vec::from_iter(numbers(0..50, 1)))).unwrap();
    assert!(store.is_dirty() && store.unflushed_bytes() > 0);
    manifest.checkpoint(&store);
    drop(store);

    files.create("left-by-a-crash").unwrap().sync().unwrap();
    let store = open(&manifest);
    let [name] = &files.list().unwrap()[..] else { panic!("{:?}", files.list()) };
    let file = std::fs::File::open(directory.path().join(name)).unwrap();
    let batches = ParquetRecordBatchReaderBuilder::try_new(file).unwrap().build().unwrap();
    assert_eq!(batches.map(|batch| batch.unwrap().num_rows()).sum::<usize>(), 50);
    assert_eq!(store.stats(TABLE).disk_bytes, files.size(name).unwrap());
    assert!(files.read_at(name, 1, usize::MAX).is_err());

    let view = store.view(TABLE);
    store.replace(TABLE, &HandleRange::all(), None);
    manifest.checkpoint(&store);
    assert!(manifest.0.is_empty());
    assert_eq!(drain(&view, &spec(INTEGER, 1), &[]).unwrap().0.len(), 50);
    drop(view);
    assert!(files.list().unwrap().is_empty());
}
