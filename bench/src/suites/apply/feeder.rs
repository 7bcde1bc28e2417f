//! Writes the table's updates to the Raft log, as TiKV logs them.

use std::time::{Duration, Instant};

use anyhow::Result;
use tideline_codec::datum::Datum;
use tideline_codec::key;
use tideline_codec::mvcc::{Lock, LockKind, Write, WriteKind};
use tideline_codec::row::RowBuilder;

use super::BATCH_ROWS;
use super::rows::{Row, Table};
use crate::leader::{Command, Leader, Snapshots};

const PROMISE_INTERVAL: Duration = Duration::from_secs(1);
const LOCK_TTL_MS: u64 = 3000;

pub struct Feeder {
    pub leader: Leader,
    table_id: i64,
    pub table: Table,
    builder: RowBuilder,
    /// Of the last transaction. The next starts there.
    commit_ts: u64,
    promised_at: Instant,
    /// The encoded key and the value of each row of a transaction. The buffers serve again.
    pairs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Feeder {
    /// Copies the first rows by snapshot.
    pub async fn load(mut leader: Leader, table_id: i64, table: Table) -> Result<Self> {
        let (commit_ts, mut builder) = (leader.timestamp().await?, RowBuilder::default());
        let (mut snapshots, mut value) = (Snapshots::new(table_id, commit_ts)?, Vec::new());
        for row in table.rows() {
            encode(&table, row, &mut builder, &mut value);
            snapshots.push(&key::record(table_id, &key::int_handle(row.id)), &value)?;
        }
        leader.copy(&snapshots.finish()?).await?;
        let pairs = vec![Default::default(); BATCH_ROWS];
        Ok(Self { leader, table_id, table, builder, commit_ts, promised_at: Instant::now(), pairs })
    }

    /// One two-phase commit: a prewrite entry and then a commit entry in each region.
    pub async fn transact(&mut self) -> Result<()> {
        let mut raw_key = Vec::new();
        for (row, (key, value)) in self.table.update(BATCH_ROWS).into_iter().zip(&mut self.pairs) {
            raw_key.clear();
            key::record_into(self.table_id, &key::int_handle(row.id), &mut raw_key);
            key.clear();
            key::encode_into(&raw_key, key);
            encode(&self.table, row, &mut self.builder, value);
        }
        let start_ts = self.commit_ts;
        let prewrite = |command: &mut Command, (key, value): &(Vec<u8>, Vec<u8>)| {
            let lock = Lock::new(LockKind::Put, &raw_key, start_ts, LOCK_TTL_MS);
            let lock = Lock { short_value: Some(value), min_commit_ts: start_ts + 1, ..lock };
            command.put("lock", key, &lock.encode());
        };
        self.leader.append(&self.pairs, |(key, _)| key, prewrite).await?;

        self.commit_ts = self.leader.timestamp().await?;
        let (mut versioned_key, mut record) = (Vec::new(), Vec::new());
        let commit = |command: &mut Command, (key, value): &(Vec<u8>, Vec<u8>)| {
            versioned_key.clone_from(key);
            key::append_ts(&mut versioned_key, self.commit_ts);
            record.clear();
            Write::new(WriteKind::Put, start_ts, Some(value)).encode_into(&mut record);
            command.put("write", &versioned_key, &record);
            command.delete("lock", key);
        };
        self.leader.append(&self.pairs, |(key, _)| key, commit).await?;
        if self.promised_at.elapsed() >= PROMISE_INTERVAL {
            self.promised_at = Instant::now();
            self.leader.promise(self.commit_ts);
        }
        self.leader.attend().await
    }
}

fn encode(table: &Table, row: Row, builder: &mut RowBuilder, value: &mut Vec<u8>) {
    builder.push(2, &Datum::Int(row.k));
    (3..).zip(table.text(row)).for_each(|(id, text)| builder.push(id, &Datum::Bytes(text.as_bytes().into())));
    value.clear();
    builder.finish(value);
}
