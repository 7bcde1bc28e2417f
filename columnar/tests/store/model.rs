//! Holds the store to an ordered map through random histories.
//!
//! `TIDELINE_SEED=n` replays one history, and `TIDELINE_SEEDS=n` tries more than the usual number.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use rand::prelude::*;
use tideline_columnar::scan::ScanMetrics;
use tideline_columnar::{Config, Cut, HandleRange, Store, TableId, View};
use tideline_safets::Timestamp;

use crate::filters::check_random_query;
use crate::harness::{Harness, TABLE};
use crate::rows::*;

const TABLES: [TableId; 2] = [TABLE, TableId(-1)];
const STEPS: usize = 120;

/// How often each thing worth testing happened.
#[derive(Debug, Default)]
struct Coverage(BTreeMap<&'static str, u64>);

impl Coverage {
    fn add(&mut self, what: &'static str, times: impl Into<u64>) {
        *self.0.entry(what).or_default() += times.into();
    }

    fn add_scan(&mut self, metrics: ScanMetrics) {
        let ScanMetrics { invisible, pruned, whole, cached_mask, computed_mask, filtered, .. } = metrics;
        self.add("invisible packs", invisible);
        self.add("pruned packs", pruned);
        self.add("whole packs", whole);
        self.add("cached masks", cached_mask);
        self.add("computed masks", computed_mask);
        self.add("filtered packs", filtered);
    }

    fn assert_complete(&self) {
        assert!(self.0.values().all(|times| *times > 0), "some path never ran: {self:?}");
    }
}

/// The seeds to try, and whether they are enough to reach every path.
fn seeds(usual: u64) -> (Range<u64>, bool) {
    let number = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    match number("TIDELINE_SEED") {
        Some(seed) => (seed..seed + 1, false),
        None => (0..number("TIDELINE_SEEDS").unwrap_or(usual).max(usual), true),
    }
}

#[derive(Clone, Default)]
struct State {
    tables: [Model; 2],
    oldest: u64,
}

/// A change to the store, made up in advance so that it can also be made in the middle of a compaction.
type Change = Box<dyn FnOnce(&Store) + Send>;

struct History<'a> {
    rng: StdRng,
    harness: Harness,
    handles: u8,
    holes: f64,
    now: u64,
    live: State,
    durable: State,
    cut: Option<(Cut, State)>,
    /// Each with the table as it then was, and the `oldest` that it pins.
    views: Vec<(View, Model, u64)>,
    coverage: &'a mut Coverage,
}

impl History<'_> {
    fn handle(&mut self) -> Vec<u8> {
        let first = self.rng.random_range(0..self.handles);
        match self.rng.random_range(0..40) {
            0 => Vec::new(),
            1..6 => vec![first, 0],
            _ => vec![first],
        }
    }

    fn range(&mut self) -> HandleRange {
        let mut bounds = [self.handle(), self.handle()];
        if self.rng.random_bool(0.95) {
            bounds.sort();
        }
        let [start, end] = bounds;
        HandleRange { start, end: self.rng.random_bool(0.85).then_some(end) }
    }

    fn version(&mut self, commit_ts: u64, columns: usize) -> Version {
        let row = self.rng.random_bool(0.8).then(|| random_row(&mut self.rng, columns, self.holes));
        (self.handle(), commit_ts, row)
    }

    fn columns(&mut self) -> usize {
        *[3, 9, SHOWN.len(), SHOWN.len(), SHOWN.len()].choose(&mut self.rng).unwrap()
    }

    fn apply(&mut self, table: usize) -> Change {
        let (columns, mut versions) = (self.columns(), Vec::new());
        for _ in 0..*[1, 1, 2, 5, 25].choose(&mut self.rng).unwrap() {
            self.now += self.rng.random_range(0..3);
            let commit_ts = match self.rng.random_range(0..5) {
                0 => self.rng.random_range(self.live.oldest..=self.now) + 1,
                _ => self.now + 1,
            };
            let model = &self.live.tables[table];
            let repeat = self.rng.random_bool(0.1).then(|| model.versions().choose(&mut self.rng)).flatten();
            let repeat = repeat.filter(|(_, commit_ts, _)| *commit_ts > self.live.oldest);
            self.coverage.add("repeats", repeat.is_some());
            versions.push(repeat.unwrap_or_else(|| self.version(commit_ts, columns)));
        }
        self.live.tables[table].apply(&versions);
        Box::new(move |store| store.apply(TABLES[table], batch(&versions)).unwrap())
    }

    /// The staged versions reach outside the range, and gain columns from one push to the next.
    fn replace(&mut self, table: usize) -> Change {
        let (range, mut with) = (self.range(), Model::default());
        for _ in 0..*[0, 10, 80].choose(&mut self.rng).unwrap() {
            let (commit_ts, columns) = (self.rng.random_range(0..=self.now), self.columns());
            with.apply(&[self.version(commit_ts, columns)]);
        }
        let mut stager = self.harness.store.stage(TABLES[table]);
        for push in Vec::from_iter(with.versions()).chunks(self.rng.random_range(1..12)) {
            stager.push(batch(push)).unwrap();
        }
        let staged = (!with.0.is_empty()).then(|| stager.finish().unwrap());
        self.live.tables[table].replace(&range, &with);
        Box::new(move |store| store.replace(TABLES[table], &range, staged))
    }

    /// Begins a cut, or takes the one begun to one of its possible ends.
    fn cut(&mut self) {
        let Some((mut cut, state)) = self.cut.take() else {
            self.cut = Some((self.harness.store.freeze(), self.live.clone()));
            return;
        };
        if self.rng.random_bool(0.2) {
            self.harness
                .files
                .before_create(self.rng.random_range(0..3), || Err(io::ErrorKind::StorageFull.into()));
            let failed = cut.write().is_err();
            assert_ne!(failed, self.harness.files.disarm());
            self.coverage.add("failed cuts", failed);
        }
        let changes = cut.write().unwrap();
        let outcome = self.rng.random_range(0..8);
        self.coverage.add("cuts dropped before the commit", outcome == 0);
        self.coverage.add("cuts dropped after the commit", outcome == 1);
        if outcome > 0 {
            self.harness.manifest.commit(changes);
            self.durable = state;
        }
        if outcome > 1 {
            cut.committed();
        }
    }

    /// Compacts, often with a change, a scan or a whole cut just as it begins to write.
    fn compact(&mut self, table: usize) {
        let pinned = self.views.iter().map(|(.., pinned)| *pinned).min().unwrap_or(self.now);
        let oldest = self.rng.random_range(self.live.oldest..=pinned);
        self.live.oldest = oldest;
        let change = match self.rng.random_range(0..4) {
            0 => self.replace(table),
            1 | 2 => self.apply(table),
            _ => Box::new(|_: &Store| {}),
        };
        let (store, (sender, outcome)) = (self.harness.store.clone(), std::sync::mpsc::channel());
        let cuts = self.cut.is_none() && self.rng.random();
        let interlude = Arc::new(std::sync::Mutex::new(Some(move || {
            change(&store);
            let mut cut = cuts.then(|| store.freeze());
            sender.send(cut.as_mut().map(|cut| cut.write().unwrap()).zip(cut)).unwrap();
        })));
        let run = move || interlude.lock().unwrap().take().map(|interlude| interlude());
        let hook = run.clone();
        self.harness.files.before_create(0, move || {
            hook();
            Ok(())
        });
        let compacted = self.harness.store.compact(&|_| Timestamp(oldest)).unwrap();
        self.coverage.add("compactions", compacted);
        self.coverage.add("changes during a compaction", !self.harness.files.disarm());
        run();
        if let Some((changes, cut)) = outcome.recv().unwrap() {
            self.harness.manifest.commit(changes);
            self.durable = self.live.clone();
            cut.committed();
        }
    }

    fn read(&mut self, view: &View, model: &Model, oldest: u64) {
        let read_ts = if self.rng.random() { u64::MAX } else { self.rng.random_range(oldest..=self.now + 1) };
        let range = if self.rng.random_bool(0.7) { HandleRange::all() } else { self.range() };
        self.coverage.add_scan(check_random_query(&mut self.rng, view, model, read_ts, range));
    }

    fn read_now(&mut self, table: usize) {
        self.read(
            &self.harness.store.view(TABLES[table]),
            &self.live.tables[table].clone(),
            self.live.oldest,
        );
    }

    fn step(mut self) -> Self {
        let table = usize::from(self.rng.random_bool(0.15));
        match self.rng.random_range(0..100) {
            0..35 => self.apply(table)(&self.harness.store),
            35..39 => self.replace(table)(&self.harness.store),
            39..57 => self.cut(),
            57..69 => self.compact(table),
            69..73 => {
                let view = self.harness.store.view(TABLES[table]);
                self.views.push((view, self.live.tables[table].clone(), self.live.oldest));
            }
            73..80 if !self.views.is_empty() => {
                let (view, model, oldest) =
                    self.views.swap_remove(self.rng.random_range(0..self.views.len()));
                self.read(&view, &model, oldest);
                self.coverage.add("reads of old views", true);
                self.views.extend(self.rng.random_bool(0.3).then_some((view, model, oldest)));
            }
            80..82 => return self.restart(),
            _ => self.read_now(table),
        }
        self
    }

    fn restart(mut self) -> Self {
        (self.cut, self.views) = (None, Vec::new());
        self.coverage.add("restarts", true);
        History { harness: self.harness.restart(), live: self.durable.clone(), ..self }
    }

    /// Compaction comes to an end, and leaves exactly the files that the manifest names.
    fn finish(mut self) {
        (self.cut, self.views, self.live.oldest) = (None, Vec::new(), self.now + 1);
        let store = &self.harness.store;
        assert!((0..1000).any(|_| !store.compact(&|_| Timestamp(self.live.oldest)).unwrap()));
        self.harness.checkpoint();
        assert_eq!((self.harness.store.is_dirty(), self.harness.store.unflushed_bytes()), (false, 0));
        let files = self.harness.file_names();
        self.durable = self.live.clone();
        let mut restarted = self.restart();
        assert_eq!(restarted.harness.file_names(), files);
        (0..TABLES.len()).for_each(|table| restarted.read_now(table));
    }
}

#[test]
fn random_histories_agree_with_an_ordered_map() {
    let ((seeds, are_many), mut coverage) = (seeds(10), Coverage::default());
    for seed in seeds {
        println!("TIDELINE_SEED={seed}");
        let mut rng = StdRng::seed_from_u64(seed);
        let pack_rows = *[1, 3, 4, 8, 16, 100].choose(&mut rng).unwrap();
        let cache_bytes = *[0, 20_000, 1 << 30, 1 << 30].choose(&mut rng).unwrap();
        let history = History {
            harness: Harness::new(Config {
                pack_rows,
                segment_rows: pack_rows * rng.random_range(2..20),
                cache_bytes,
                pack_bytes: *[4000, 1 << 20, 1 << 20].choose(&mut rng).unwrap(),
            }),
            handles: *[4, 30, 200].choose(&mut rng).unwrap(),
            holes: *[0.0, 0.05, 0.5].choose(&mut rng).unwrap(),
            rng,
            now: 0,
            live: State::default(),
            durable: State::default(),
            cut: None,
            views: Vec::new(),
            coverage: &mut coverage,
        };
        (0..STEPS).fold(history, |history, _| history.step()).finish();
    }
    if are_many {
        coverage.assert_complete();
    }
}

/// Tiny packs never fill a word of a mask or outgrow a dictionary.
#[test]
fn filters_on_large_packs_agree_with_an_ordered_map() {
    for seed in seeds(3).0 {
        println!("TIDELINE_SEED={seed}");
        let mut rng = StdRng::seed_from_u64(seed);
        let (mut harness, mut model) = (Harness::with_packs_of(900), Model::default());
        for (commit_ts, step) in [(1, 1), (2, 7)] {
            let holes = (seed % 3) as f64 / 10.0;
            let version =
                |number| (handle(number), commit_ts, Some(random_row(&mut rng, SHOWN.len(), holes)));
            let versions = Vec::from_iter((0..1000).step_by(step).map(version));
            model.apply(&versions);
            harness.apply(versions);
            harness.checkpoint();
        }
        let mut filtered = 0;
        for query in 0..60 {
            let view = harness.store.view(TABLE);
            filtered +=
                check_random_query(&mut rng, &view, &model, 1 + query % 2, HandleRange::all()).filtered;
        }
        assert!(filtered > 0);
    }
}
