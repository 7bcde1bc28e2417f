//! A store with its manifest and a disk that can fail, and ways to read it.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use tideline_columnar::scan::{NarrowValues, Pack, Predicate, ScanMetrics, ScanSpec};
use tideline_columnar::*;
use tideline_safets::Timestamp;

use crate::rows::{Version, batch, read};

pub const TABLE: TableId = TableId(7);

/// A row as a scan shows it.
pub type Shown = Vec<Option<Value>>;

type Hook = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// Memory files that count their use, and can run a hook just before a file is created.
#[derive(Default)]
pub struct TestFiles {
    pub memory: MemoryFiles,
    pub operations: AtomicUsize,
    hook: Mutex<Option<(usize, Hook)>>,
}

impl TestFiles {
    /// Runs `hook` once `skip` more files have been created. If it fails, so does the creation.
    pub fn before_create(&self, skip: usize, hook: impl FnOnce() -> io::Result<()> + Send + 'static) {
        *self.hook.lock().unwrap() = Some((skip, Box::new(hook)));
    }

    /// Whether the hook had yet to run.
    pub fn disarm(&self) -> bool {
        self.hook.lock().unwrap().take().is_some()
    }

    fn counted(&self) -> &MemoryFiles {
        self.operations.fetch_add(1, Relaxed);
        &self.memory
    }
}

impl Files for TestFiles {
    fn create(&self, name: &str) -> io::Result<Box<dyn FileWriter>> {
        let armed = self.hook.lock().unwrap().take();
        match armed {
            Some((0, hook)) => hook()?,
            Some((skip, hook)) => self.before_create(skip - 1, hook),
            None => {}
        }
        self.counted().create(name)
    }

    fn read_at(&self, name: &str, offset: u64, len: usize) -> io::Result<Bytes> {
        self.counted().read_at(name, offset, len)
    }

    fn size(&self, name: &str) -> io::Result<u64> {
        self.counted().size(name)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.counted().list()
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.counted().remove(name)
    }
}

#[derive(Clone, Default)]
pub struct Manifest(pub BTreeMap<Vec<u8>, Vec<u8>>);

impl Manifest {
    pub fn commit(&mut self, changes: Vec<ManifestChange>) {
        for (key, value) in changes {
            match value {
                Some(value) => self.0.insert(key, value),
                None => self.0.remove(&key),
            };
        }
    }

    pub fn checkpoint(&mut self, store: &Store) {
        let mut cut = store.freeze();
        self.commit(cut.write().unwrap());
        cut.committed();
    }
}

pub struct Harness {
    pub store: Arc<Store>,
    pub files: Arc<TestFiles>,
    pub manifest: Manifest,
    config: Config,
}

impl Harness {
    pub fn new(config: Config) -> Harness {
        Harness::open(Arc::default(), Manifest::default(), config)
    }

    pub fn with_packs_of(pack_rows: usize) -> Harness {
        Harness::new(Config { pack_rows, segment_rows: pack_rows * 8, ..Config::default() })
    }

    fn open(files: Arc<TestFiles>, manifest: Manifest, config: Config) -> Harness {
        let store = Arc::new(Store::open(files.clone(), manifest.0.clone(), config.clone()).unwrap());
        Harness { store, files, manifest, config }
    }

    /// Crashes, and opens the store again. Views and cuts must have been dropped.
    pub fn restart(self) -> Harness {
        let Harness { store, files, manifest, config } = self;
        files.memory.crash();
        drop(store);
        Harness::open(files, manifest, config)
    }

    pub fn checkpoint(&mut self) {
        self.manifest.checkpoint(&self.store);
    }

    pub fn apply(&self, versions: impl IntoIterator<Item = Version>) {
        self.store.apply(TABLE, batch(&Vec::from_iter(versions))).unwrap();
    }

    /// Replaces a range with sorted versions.
    pub fn load(&self, range: &HandleRange, versions: impl IntoIterator<Item = Version>) {
        let mut stager = self.store.stage(TABLE);
        stager.push(batch(&Vec::from_iter(versions))).unwrap();
        self.store.replace(TABLE, range, Some(stager.finish().unwrap()));
    }

    pub fn scan(&self, spec: &ScanSpec) -> Result<(Vec<Shown>, ScanMetrics)> {
        drain(&self.store.view(TABLE), spec, &[])
    }

    pub fn file_names(&self) -> Vec<String> {
        self.files.memory.list().unwrap()
    }
}

/// Reads one column of the whole table.
pub fn spec(column: usize, read_ts: u64) -> ScanSpec {
    ScanSpec {
        read_ts: Timestamp(read_ts),
        range: HandleRange::all(),
        columns: vec![read(column, None)],
        filter: vec![],
    }
}

/// The rows of a scan, sorted. On the way it checks that narrow columns agree with widened ones.
pub fn drain(view: &View, spec: &ScanSpec, extra: &[Predicate]) -> Result<(Vec<Shown>, ScanMetrics)> {
    let scan = view.scan(spec.clone())?;
    let mut rows = Vec::new();
    while let Some(pack) = scan.pull(extra)? {
        let mut shown = vec![Shown::new(); pack.selected()];
        for (column, read) in spec.columns.iter().enumerate() {
            let array = pack.array(column)?;
            assert_eq!((array.data_type(), array.len()), (&read.shown, pack.selected()));
            for (row, narrow) in narrow_values(&pack, column)?.into_iter().enumerate() {
                assert_eq!(narrow, Value::at(&array, row));
                shown[row].push(narrow);
            }
        }
        rows.extend(shown);
    }
    rows.sort();
    Ok((rows, scan.metrics()))
}

fn narrow_values(pack: &Pack, column: usize) -> Result<Shown> {
    let narrow = pack.narrow(column)?;
    let value = |row: usize| match &narrow.values {
        _ if narrow.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => None,
        NarrowValues::Integers(frame) => {
            Some(Value::Integer(frame.base + i128::from(frame.offsets.get(row))))
        }
        NarrowValues::Floats(values) => Some(Value::float(values[row])),
        NarrowValues::Dictionary { codes, entries } => Value::at(entries.bytes(), codes.get(row) as usize),
        NarrowValues::Strings(strings) => Value::at(strings.bytes(), row),
        NarrowValues::Wide(array) => Value::at(array, row),
    };
    Ok(match pack.indices() {
        Some(rows) => rows.iter().map(|row| value(*row as usize)).collect(),
        None => (0..pack.rows()).map(value).collect(),
    })
}
