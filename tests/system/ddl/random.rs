//! Random DDL, DML, flushes and restarts against a model, with the schema held back from the replica at times.
//!
//! There are four tables: one with a key, one without, one with partitions, and one to exchange with its first
//! partition. The last two get the same changes to their columns.

use std::cell::Cell as Flag;
use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, SeedableRng};
use tideline_query::{ErrorKind, Session};

use super::Cluster;
use super::model::{Column, Table, literal, same_family};

/// A run goes on after so many steps until it has met every case.
const STEPS: usize = 120;
const MAX_STEPS: usize = 1500;
const NAMES: [&str; 3] = ["a", "b", "c"];
const PARTITIONED: usize = 2;
const EXCHANGED: usize = 3;
/// The bound of the first partition, which no DDL changes.
const FIRST_BOUND: i64 = 10_000;

const CASES: [&str; 15] = [
    WIDENED,
    MADE_NULLABLE,
    DEFAULT_CHANGED,
    ADDED_AGAIN,
    EXCHANGED_UNDER_WRITES,
    "narrowed",
    "rewritten",
    "rolled back",
    "recovered",
    "renamed",
    "reorganised",
    "flushed",
    "restarted",
    "read mid-way",
    "held back",
];
const WIDENED: &str = "a narrow integer widened, unknown to the replica, just before a large value";
const MADE_NULLABLE: &str = "NOT NULL made nullable on a column whose origin default rows rely on";
const DEFAULT_CHANGED: &str = "a default changed after rows were written without the column";
const ADDED_AGAIN: &str = "a column dropped and added again under its old name";
const EXCHANGED_UNDER_WRITES: &str = "a partition exchanged while writes go on";

/// A timestamp, a table, and what it may hold then: in the midst of DDL, what it did before or does after.
type Moment = (u64, usize, Vec<Table>);

struct Run {
    cluster: Cluster,
    rng: StdRng,
    tables: [Table; 4],
    moments: Vec<Moment>,
    is_held: bool,
    next_id: i64,
    met: BTreeSet<&'static str>,
}

#[tokio::test(flavor = "multi_thread")]
async fn random_changes_always_match_a_model() -> Result<()> {
    for seed in 0..std::env::var("TIDELINE_SEEDS").map_or(Ok(1), |count| count.parse())? {
        run(seed).await.with_context(|| format!("seed {seed}"))?;
    }
    Ok(())
}

async fn run(seed: u64) -> Result<()> {
    let mut cluster = Cluster::start().await?;
    cluster.execute("CREATE DATABASE other").await?;
    let first = format!("PARTITION BY RANGE (id) ({})", partitions(&[FIRST_BOUND]));
    let mut tables: [Table; 4] = Default::default();
    let kinds = [("PRIMARY KEY", ""), ("", ""), ("PRIMARY KEY", first.as_str()), ("PRIMARY KEY", "")];
    for (slot, (key, rest)) in kinds.into_iter().enumerate() {
        tables[slot].name = format!("test.t{slot}");
        cluster.execute(&format!("CREATE TABLE t{slot} (id BIGINT {key}, v BIGINT) {rest}")).await?;
    }
    tables[PARTITIONED].bounds = vec![FIRST_BOUND];
    let (rng, moments, met) = (StdRng::seed_from_u64(seed), Vec::new(), BTreeSet::new());
    let mut run = Run { cluster, rng, tables, moments, is_held: false, next_id: 100, met };
    for step in 0..MAX_STEPS {
        if step >= STEPS && run.met.len() == CASES.len() {
            break;
        }
        run.step().await.with_context(|| format!("step {step}"))?;
    }
    assert_eq!(run.met, BTreeSet::from(CASES), "seed {seed}");
    run.cluster.restart().await?;
    for moment in (0..run.moments.len()).step_by(4) {
        run.check(moment, true).await?;
    }
    run.cluster.stop().await
}

fn partitions(bounds: &[i64]) -> String {
    Vec::from_iter(bounds.iter().map(|bound| format!("PARTITION p{bound} VALUES LESS THAN ({bound})")))
        .join(", ")
}

impl Run {
    async fn step(&mut self) -> Result<()> {
        let unchecked = self.moments.len();
        match self.rng.random_range(0..30) {
            0 => self.cluster.restart().await.map(|()| self.meet("restarted", true))?,
            1..3 => self.cluster.flush().await.map(|()| self.meet("flushed", true))?,
            3..7 => {
                let hold = self.cluster.store.hold_point_reads().await;
                self.is_held = true;
                for _ in 0..6 {
                    self.change().await?;
                }
                drop(hold);
                self.is_held = false;
                self.tables
                    .iter_mut()
                    .flat_map(|table| &mut table.columns)
                    .for_each(|c| c.is_secretly_wider = false);
                self.meet("held back", true);
            }
            _ => self.change().await?,
        }
        let slots = BTreeSet::from_iter(self.moments[unchecked..].iter().map(|(_, slot, _)| *slot));
        let earlier = (0..unchecked).choose(&mut self.rng.clone());
        let last_of = |slot| self.moments.iter().rposition(|(_, other, _)| *other == slot);
        let latest = Vec::from_iter(slots.into_iter().filter_map(last_of));
        for moment in &latest {
            self.check(*moment, false).await?;
        }
        for moment in (unchecked..self.moments.len()).filter(|moment| !latest.contains(moment)).chain(earlier)
        {
            self.check(moment, true).await?;
        }
        Ok(())
    }

    fn meet(&mut self, case: &'static str, holds: bool) {
        self.met.extend(holds.then_some(case));
    }

    fn remember(&mut self, slots: &[usize]) {
        let now = self.cluster.store.timestamp();
        self.moments.extend(slots.iter().map(|slot| (now, *slot, vec![self.tables[*slot].clone()])));
    }

    /// Compares the replica with a moment, as of its timestamp or as it is now. A filter has partitions pruned.
    async fn check(&mut self, moment: usize, is_past: bool) -> Result<()> {
        let (ts, _, candidates) = &self.moments[moment];
        let as_of = if is_past { format!("AS OF TIMESTAMP {ts}") } else { String::new() };
        let least_id = [0, 0, 7, FIRST_BOUND, FIRST_BOUND + 15][moment % 5];
        let sql = format!("SELECT * FROM {} {as_of} WHERE id >= {least_id} ORDER BY id", candidates[0].name);
        let found = self.cluster.reader.query(&sql).await?.lines();
        let expected = Vec::from_iter(candidates.iter().map(|table| table.lines(least_id)));
        ensure!(expected.contains(&found), "{sql} gave {found:?}, and not one of {expected:?}");
        self.meet("read mid-way", expected.len() > 1);
        Ok(())
    }

    async fn change(&mut self) -> Result<()> {
        let slot = self.rng.random_range(0..4);
        let twins: &[usize] = if slot < PARTITIONED { &[slot] } else { &[PARTITIONED, EXCHANGED] };
        match self.rng.random_range(0..20) {
            0..6 => return self.write(slot).await,
            6..15 => self.alter_column(twins).await?,
            _ if slot < PARTITIONED => self.alter_table(slot).await?,
            _ => self.alter_partitions().await?,
        }
        self.remember(twins);
        if self.is_held { self.write(slot).await } else { Ok(()) }
    }

    async fn write(&mut self, slot: usize) -> Result<()> {
        let format = self.rng.random_range(1..=2);
        self.cluster.execute(&format!("SET tidb_row_format_version = {format}")).await?;
        for _ in 0..3 {
            let (rng, table) = (&mut self.rng, &mut self.tables[slot]);
            let upper = table.bounds.last().filter(|last| **last > FIRST_BOUND && rng.random());
            let id = upper.map_or(0..20, |last| FIRST_BOUND..*last).choose(rng).unwrap();
            let (name, v) = (&table.name, rng.random_range(0..100));
            let cells = Vec::from_iter(table.columns.iter().map(|column| column.value(rng)));
            let pairs = table.columns.iter().zip(&cells);
            let sql = if !table.rows.contains_key(&id) {
                let cells: String = cells.iter().map(|cell| format!(", {}", literal(*cell))).collect();
                format!("INSERT INTO {name} VALUES ({id}, {v}{cells})")
            } else if rng.random_ratio(2, 3) {
                let cells: String =
                    pairs.map(|(column, cell)| format!(", {} = {}", column.name, literal(*cell))).collect();
                format!("UPDATE {name} SET v = {v}{cells} WHERE id = {id}")
            } else {
                format!("DELETE FROM {name} WHERE id = {id}")
            };
            ensure!(self.cluster.execute(&sql).await? == 1, "{sql} changed no row");
            table.delete(id..id + 1);
            if !sql.starts_with("DELETE") {
                let is_large = table.columns.iter().any(|column| column.is_secretly_wider);
                table.rows.insert(id, (v, cells));
                self.meet(WIDENED, is_large);
            }
        }
        self.remember(&[slot]);
        Ok(())
    }

    async fn alter_column(&mut self, slots: &[usize]) -> Result<()> {
        let name = *NAMES.choose(&mut self.rng).unwrap();
        let mut new = Column::random(&mut self.rng, name);
        let columns = &self.tables[slots[0]].columns;
        let Some(at) = columns.iter().position(|column| column.name == name) else {
            let at = self.rng.random_range(0..=columns.len());
            return self.add_column(slots, new, at).await;
        };
        let old = columns[at].clone();
        let unused = NAMES.into_iter().find(|name| columns.iter().all(|column| column.name != *name));
        let is_relied_on = slots.iter().any(|slot| !self.tables[*slot].columns[at].lacking.is_empty());
        match (self.rng.random_range(0..10), unused) {
            (0..2, _) => {
                let drop = |table: &mut Table| {
                    table.columns.remove(at);
                    table.rows.values_mut().for_each(|(_, cells)| _ = cells.remove(at));
                    table.dropped.extend((!table.rows.is_empty()).then_some(name));
                };
                return self.alter(slots, &format!("DROP COLUMN {name}"), drop).await;
            }
            (2, Some(unused)) => {
                let rename = |table: &mut Table| table.columns[at].name = unused;
                return self.alter(slots, &format!("RENAME COLUMN {name} TO {unused}"), rename).await;
            }
            (2..4, _) => {
                let default = self.rng.random_range(0..100);
                self.meet(DEFAULT_CHANGED, is_relied_on && old.default != Some(default));
                let set = |table: &mut Table| table.columns[at].default = Some(default);
                return self.alter(slots, &format!("ALTER {name} SET DEFAULT {default}"), set).await;
            }
            (4..6, _) => (new.kind, new.is_nullable, new.default) = (old.kind, true, None),
            (6..8, _) if old.kind < 2 => (new.kind, new.is_nullable) = (old.kind + 1, true),
            _ => {}
        }
        self.modify_column(slots, at, &old, new).await
    }

    async fn add_column(&mut self, slots: &[usize], new: Column, at: usize) -> Result<()> {
        let table = &self.tables[slots[0]];
        let after = at.checked_sub(1).map_or("v", |before| table.columns[before].name);
        self.meet(ADDED_AGAIN, table.dropped.contains(new.name) && !table.rows.is_empty());
        let add = |table: &mut Table| {
            let lacking = table.rows.keys().copied().filter(|_| new.default.is_some()).collect();
            table.columns.insert(at, Column { lacking, ..new.clone() });
            table.rows.values_mut().for_each(|(_, cells)| cells.insert(at, new.default));
        };
        self.alter(slots, &format!("ADD COLUMN {} AFTER {after}", new.definition()), add).await
    }

    async fn modify_column(&mut self, slots: &[usize], at: usize, old: &Column, new: Column) -> Result<()> {
        let is_in_place = same_family(old.kind, new.kind);
        let mut cells =
            slots.iter().flat_map(|slot| self.tables[*slot].rows.values().map(|(_, cells)| cells[at]));
        let fits = cells.all(|cell| new.holds(cell));
        if slots.len() > 1 && !(is_in_place && old.kind <= new.kind && fits) {
            return Ok(());
        }
        let change = format!("MODIFY {}", new.definition());
        if !fits {
            let sql = format!("ALTER TABLE {} {change}", self.tables[slots[0]].name);
            let outcome = self.cluster.playground.execute(&sql, &mut self.cluster.writer).await;
            ensure!(
                outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Invalid),
                "{sql} gave {outcome:?}"
            );
            self.meet("rolled back", true);
            return Ok(());
        }
        let is_secret = self.is_held && old.kind < new.kind && new.kind < 3;
        let modify = |table: &mut Table| {
            let lacking = table.columns[at].lacking.iter().copied().filter(|_| is_in_place).collect();
            table.columns[at] = Column { lacking, is_secretly_wider: is_secret, ..new.clone() };
        };
        self.alter(slots, &change, modify).await?;
        self.meet("narrowed", is_in_place && new.kind < old.kind);
        self.meet("rewritten", !is_in_place && !self.tables[slots[0]].rows.is_empty());
        // One row says NULL while another still says nothing.
        let table = &mut self.tables[slots[0]];
        let lacking = &table.columns[at].lacking;
        if let (Some(&id), 2.., false, true) =
            (lacking.first(), lacking.len(), old.is_nullable, new.is_nullable)
        {
            self.cluster
                .execute(&format!("UPDATE {} SET {} = NULL WHERE id = {id}", table.name, new.name))
                .await?;
            table.rows.get_mut(&id).context("a row that lacks a column is missing")?.1[at] = None;
            table.touch(id);
            self.meet(MADE_NULLABLE, true);
        }
        Ok(())
    }

    /// Runs `ALTER TABLE`. At times one row is updated over and over meanwhile, and each result remembered.
    async fn alter(&mut self, slots: &[usize], change: &str, edit: impl Fn(&mut Table)) -> Result<()> {
        for &slot in slots {
            let mut before = self.tables[slot].clone();
            edit(&mut self.tables[slot]);
            let (after, sql) = (&mut self.tables[slot], format!("ALTER TABLE {} {change}", before.name));
            let is_busy = self.rng.random_ratio(1, 4);
            let Some(id) = after.rows.last_key_value().map(|(id, _)| *id).filter(|_| is_busy) else {
                self.cluster.execute(&sql).await?;
                continue;
            };
            let update = |count: usize| format!("UPDATE {} SET v = {count} WHERE id = {id}", after.name);
            let times = self.cluster.while_writing(&sql, update).await?;
            after.touch(id);
            for (count, ts) in times.iter().enumerate() {
                for table in [&mut before, &mut *after] {
                    table.rows.entry(id).and_modify(|(v, _)| *v = count as i64);
                }
                if count % 3 == 0 {
                    self.moments.push((*ts, slot, vec![before.clone(), after.clone()]));
                }
            }
        }
        Ok(())
    }

    async fn alter_table(&mut self, slot: usize) -> Result<()> {
        let name = self.tables[slot].name.clone();
        match self.rng.random_range(0..4) {
            0 => {
                self.cluster.execute(&format!("TRUNCATE TABLE {name}")).await?;
                self.tables[slot].delete(i64::MIN..i64::MAX);
                self.tables[slot].dropped.clear();
            }
            1 => {
                self.cluster.execute(&format!("DROP TABLE {name}")).await?;
                let is_gone = self.is_held
                    || self.cluster.reader.query(&format!("SELECT id FROM {name}")).await.is_err();
                ensure!(is_gone, "{name} answers after it was dropped");
                self.cluster.execute(&format!("RECOVER TABLE {name}")).await?;
                self.meet("recovered", true);
            }
            2 if name.starts_with("other") => {
                self.cluster.execute("DROP DATABASE other").await?;
                self.cluster.execute("FLASHBACK DATABASE other").await?;
            }
            _ => {
                self.next_id += 1;
                let new =
                    format!("{}.t{}", if name.starts_with("test") { "other" } else { "test" }, self.next_id);
                self.cluster.execute(&format!("RENAME TABLE {name} TO {new}")).await?;
                self.tables[slot].name = new;
                self.meet("renamed", true);
            }
        }
        Ok(())
    }

    async fn alter_partitions(&mut self) -> Result<()> {
        let bounds = self.tables[PARTITIONED].bounds.clone();
        let (at, last) = (self.rng.random_range(0..bounds.len()), bounds[bounds.len() - 1]);
        let ids = at.checked_sub(1).map_or(0, |below| bounds[below])..bounds[at];
        let mut new = bounds.clone();
        let (change, lost) = match self.rng.random_range(0..8) {
            0..2 => return self.exchange().await,
            2 => (format!("TRUNCATE PARTITION p{}", ids.end), ids),
            3 if at > 0 => (format!("DROP PARTITION p{}", new.remove(at)), ids),
            4..7 if at > 0 => {
                let middle = (ids.start + 1..ids.end).choose(&mut self.rng);
                let parts = Vec::from_iter(middle.into_iter().chain([ids.end]));
                new.splice(at..=at, parts.clone());
                self.meet("reorganised", self.tables[PARTITIONED].rows.range(ids.clone()).next().is_some());
                (format!("REORGANIZE PARTITION p{} INTO ({})", ids.end, partitions(&parts)), 0..0)
            }
            _ => {
                new.push(last + 10);
                (format!("ADD PARTITION ({})", partitions(&[last + 10])), 0..0)
            }
        };
        let edit = |table: &mut Table| {
            table.delete(lost.clone());
            table.bounds = new.clone();
        };
        self.alter(&[PARTITIONED], &change, edit).await
    }

    /// Rows keep going into the partition. Those that came before the swap end up in the other table.
    async fn exchange(&mut self) -> Result<()> {
        let [.., whole, part] = &mut self.tables;
        let sql =
            format!("ALTER TABLE {} EXCHANGE PARTITION p{FIRST_BOUND} WITH TABLE {}", whole.name, part.name);
        let first = self.next_id;
        let insert =
            |count: usize| format!("INSERT INTO {} (id, v) VALUES ({}, 0)", whole.name, first + count as i64);
        let written = self.cluster.while_writing(&sql, insert).await?.len() as i64;
        self.next_id += written;
        let early =
            self.cluster.execute(&format!("UPDATE {} SET v = 0 WHERE id >= {first}", part.name)).await?
                as i64;
        (first..first + early).for_each(|id| whole.insert_defaults(id, 0));
        let mut upper = whole.rows.split_off(&FIRST_BOUND);
        std::mem::swap(&mut whole.rows, &mut part.rows);
        whole.rows.append(&mut upper);
        for (ours, theirs) in whole.columns.iter_mut().zip(&mut part.columns) {
            let mut upper = ours.lacking.split_off(&FIRST_BOUND);
            std::mem::swap(&mut ours.lacking, &mut theirs.lacking);
            ours.lacking.append(&mut upper);
        }
        (first + early..first + written).for_each(|id| whole.insert_defaults(id, 0));
        self.meet(EXCHANGED_UNDER_WRITES, 0 < early && early < written);
        Ok(())
    }
}

impl Cluster {
    /// Runs DDL while another session writes, until one write after its end. Returns a timestamp after each.
    async fn while_writing(&self, ddl: &str, write: impl Fn(usize) -> String) -> Result<Vec<u64>> {
        let (is_done, mut times) = (Flag::new(false), Vec::new());
        let [mut altering, mut writing] = [(); 2].map(|()| Session::new("test"));
        self.playground.execute("SET playground_ddl_pause = 40", &mut altering).await?;
        let alter = async {
            let outcome = self.playground.execute(ddl, &mut altering).await;
            is_done.set(true);
            outcome.context(ddl.to_owned())
        };
        let writes = async {
            loop {
                let (is_last, sql) = (is_done.get(), write(times.len()));
                self.playground.execute(&sql, &mut writing).await.context(sql)?;
                times.push(self.store.timestamp());
                if is_last {
                    return anyhow::Ok(());
                }
            }
        };
        tokio::try_join!(alter, writes)?;
        Ok(times)
    }
}
