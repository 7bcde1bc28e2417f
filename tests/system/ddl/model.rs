//! What the tables should hold: plain rows, rewritten at once by each change. Every value is an integer, which
//! each type here prints alike.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

pub type Cell = Option<i64>;

/// A column type, and the values that it holds. The first three differ only in width, as do the last two.
static KINDS: [(&str, RangeInclusive<i64>); 7] = [
    ("TINYINT", -128..=127),
    ("INT", -(1 << 31)..=(1 << 31) - 1),
    ("BIGINT", i64::MIN..=i64::MAX),
    ("INT UNSIGNED", 0..=(1 << 32) - 1),
    ("DECIMAL(12, 0)", -999_999_999_999..=999_999_999_999),
    ("VARCHAR(3)", -99..=999),
    ("VARCHAR(20)", i64::MIN..=i64::MAX),
];

/// Whether two kinds share the way that rows hold them.
pub fn same_family(a: usize, b: usize) -> bool {
    a == b || a.max(b) < 3 || a.min(b) >= 5
}

pub fn literal(cell: Cell) -> String {
    cell.map_or("NULL".into(), |value| value.to_string())
}

#[derive(Clone)]
pub struct Column {
    pub name: &'static str,
    pub kind: usize,
    pub is_nullable: bool,
    pub default: Cell,
    /// The rows that get its origin default, as nothing has written them since it was added with one.
    pub lacking: BTreeSet<i64>,
    /// It has been widened, and the replica cannot have heard of that.
    pub is_secretly_wider: bool,
}

impl Column {
    pub fn random(rng: &mut StdRng, name: &'static str) -> Self {
        let kind = *[0, 0, 0, 1, 2, 2, 3, 4, 5, 6].choose(rng).unwrap();
        let is_nullable: bool = rng.random();
        let default = (!is_nullable || rng.random()).then(|| rng.random_range(0..100));
        Self { name, kind, is_nullable, default, lacking: BTreeSet::new(), is_secretly_wider: false }
    }

    pub fn definition(&self) -> String {
        let null = if self.is_nullable { "NULL" } else { "NOT NULL" };
        format!("{} {} {null} DEFAULT {}", self.name, KINDS[self.kind].0, literal(self.default))
    }

    pub fn holds(&self, cell: Cell) -> bool {
        cell.map_or(self.is_nullable, |value| KINDS[self.kind].1.contains(&value))
    }

    pub fn value(&self, rng: &mut StdRng) -> Cell {
        let range = &KINDS[self.kind].1;
        match rng.random_range(0..12) {
            _ if self.is_secretly_wider => Some(*range.end()),
            0 => Some(*[*range.start(), *range.end()].choose(rng).unwrap()),
            1..4 if self.is_nullable => None,
            _ => Some(rng.random_range(0..100)),
        }
    }
}

/// Besides its columns, it has `id` first, and then `v`, which no DDL touches.
#[derive(Clone, Default)]
pub struct Table {
    pub name: String,
    pub columns: Vec<Column>,
    /// By `id`: `v`, and a cell for each column.
    pub rows: BTreeMap<i64, (i64, Vec<Cell>)>,
    /// The bound of each partition, if it has any.
    pub bounds: Vec<i64>,
    /// The dropped columns that rows were written with.
    pub dropped: BTreeSet<&'static str>,
}

impl Table {
    pub fn lines(&self, least_id: i64) -> Vec<String> {
        let line = |(id, (v, cells)): (&i64, &(i64, Vec<Cell>))| {
            let cells = [Some(*id), Some(*v)].into_iter().chain(cells.iter().copied());
            Vec::from_iter(cells.map(literal)).join("|")
        };
        self.rows.range(least_id..).map(line).collect()
    }

    /// Notes that a row has been written or deleted.
    pub fn touch(&mut self, id: i64) {
        for column in &mut self.columns {
            column.lacking.remove(&id);
        }
    }

    pub fn insert_defaults(&mut self, id: i64, v: i64) {
        self.rows.insert(id, (v, self.columns.iter().map(|column| column.default).collect()));
    }

    pub fn delete(&mut self, ids: std::ops::Range<i64>) {
        self.rows.retain(|id, _| !ids.contains(id));
        self.columns.iter_mut().for_each(|column| column.lacking.retain(|id| !ids.contains(id)));
    }
}
