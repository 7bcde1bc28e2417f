//! A planner over a store in memory, with a gate that lets everything through.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::util::display::array_value_to_string;
use async_trait::async_trait;
use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;
use parking_lot::Mutex;
use tideline_codec::key::int_handle;
use tideline_codec::schema::TableInfo;
use tideline_columnar::{Column, ColumnId, Config, HandleRange, MemoryFiles, Store, TableId, Versions};
use tideline_learner::Table;
use tideline_safets::Timestamp;

use crate::plan::{Planner, Query, Tables};
use crate::scan::ScanInput;
use crate::sql::Statement;
use crate::system::SystemTable;
use crate::table::{Request, Source};
use crate::{Error, Session, Write};

pub(super) const READ_TS: Timestamp = Timestamp(100);

pub(super) struct Fixture {
    pub(super) planner: Planner,
    pub(super) session: Session,
    pub(super) source: Ungated,
    pub(super) tables: Vec<Arc<Table>>,
    files: Arc<MemoryFiles>,
    manifest: Mutex<BTreeMap<Vec<u8>, Vec<u8>>>,
}

#[derive(Clone)]
pub(super) struct Ungated {
    pub(super) store: Arc<Store>,
    /// What a gate would have been asked for.
    pub(super) asked: Arc<Mutex<Vec<(TableId, HandleRange)>>>,
}

#[async_trait]
impl Source for Ungated {
    async fn read(
        &self,
        request: Request,
        threads: usize,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        self.asked.lock().extend(request.parts());
        let views =
            request.parts().into_iter().map(|(table, range)| (self.store.view(table), range)).collect();
        request.over_views(ScanInput { read_ts: READ_TS, views }, threads)
    }

    async fn system(&self, table: &SystemTable) -> Result<RecordBatch, Error> {
        Ok(RecordBatch::new_empty((table.schema)()))
    }
}

impl Tables for Vec<Arc<Table>> {
    fn version(&self) -> i64 {
        self.len() as i64
    }

    fn find(&self, database: &str, name: &str) -> Option<&Arc<Table>> {
        self.iter().find(|table| table.database == database && table.info.name.matches(name))
    }
}

pub(super) struct Outcome {
    pub(super) names: Vec<String>,
    pub(super) rows: Vec<String>,
    pub(super) batches: Vec<RecordBatch>,
    pub(super) plan: Arc<dyn ExecutionPlan>,
}

impl Outcome {
    /// A counter, summed over the operators.
    pub(super) fn metric(&self, name: &str) -> usize {
        fn total(plan: &Arc<dyn ExecutionPlan>, name: &str) -> usize {
            let own =
                plan.metrics().and_then(|metrics| metrics.sum_by_name(name)).map_or(0, |sum| sum.as_usize());
            own + plan.children().into_iter().map(|child| total(child, name)).sum::<usize>()
        }
        total(&self.plan, name)
    }
}

/// Each row as its values with commas between.
pub(super) fn lines(batches: &[RecordBatch]) -> Vec<String> {
    let line = |batch: &RecordBatch, row| {
        let text = |column: &ArrayRef| match column.is_null(row) {
            true => "NULL".to_owned(),
            false => array_value_to_string(column, row).unwrap(),
        };
        batch.columns().iter().map(text).collect::<Vec<_>>().join(",")
    };
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| line(batch, row))).collect()
}

impl Fixture {
    pub(super) fn new(memory_limit: usize) -> Self {
        let files = Arc::new(MemoryFiles::default());
        let store = Store::open(files.clone(), [], Config::default()).unwrap();
        Self {
            planner: Planner::new(2, memory_limit, None).unwrap(),
            session: Session::new("test"),
            source: Ungated { store: Arc::new(store), asked: Arc::default() },
            tables: Vec::new(),
            files,
            manifest: Mutex::default(),
        }
    }

    pub(super) fn create(&mut self, info: TableInfo) {
        self.tables.push(Arc::new(Table { database: "test".into(), info, replicated: true }));
    }

    /// Rows whose columns, in their stored types, have the ids 1, 2 and so on.
    pub(super) fn versions(ts: u64, keys: &[i64], deleted: bool, columns: &[ArrayRef]) -> Versions {
        let column = |(id, values): (i64, &ArrayRef)| Column {
            id: ColumnId(id),
            values: values.clone(),
            absent: None,
        };
        Versions {
            handles: BinaryArray::from_iter_values(keys.iter().map(|key| int_handle(*key))),
            commit_ts: vec![Timestamp(ts); keys.len()],
            deleted: BooleanBuffer::collect_bool(keys.len(), |_| deleted),
            columns: (1..).zip(columns).map(column).collect(),
        }
    }

    pub(super) fn commit(&self, table: i64, ts: u64, keys: &[i64], deleted: bool, columns: &[ArrayRef]) {
        self.source.store.apply(TableId(table), Self::versions(ts, keys, deleted, columns)).unwrap();
    }

    /// Ends the current pack, by writing it to a file.
    pub(super) fn flush(&self) {
        let mut cut = self.source.store.freeze();
        for (key, value) in cut.write().unwrap() {
            let mut manifest = self.manifest.lock();
            manifest.remove(&key);
            manifest.extend(value.map(|value| (key, value)));
        }
        cut.committed();
    }

    /// Crashes, and opens the store as of the last flush.
    pub(super) fn restart(mut self) -> Self {
        self.files.crash();
        let manifest = self.manifest.lock().clone();
        self.source.store = Arc::new(Store::open(self.files.clone(), manifest, Config::default()).unwrap());
        self
    }

    pub(super) async fn run(&self, sql: &str) -> Result<Outcome, Error> {
        match Statement::parse(sql)? {
            Statement::Query(query) => self.run_query(&query).await,
            Statement::Write(Write::Unparsed { error, .. }) => Err(error),
            _ => panic!("not a query: {sql}"),
        }
    }

    pub(super) async fn run_query(&self, query: &Query) -> Result<Outcome, Error> {
        let scope = self.session.scope();
        let planned = self.planner.logical(query, &scope, &self.tables)?;
        let names = planned.schema.fields().iter().map(|field| field.name().clone()).collect();
        let plan =
            self.planner.operators(planned, (query, &scope, &self.tables), self.source.clone()).await?;
        let batches: Vec<_> = self.planner.execute(plan.clone())?.try_collect().await?;
        Ok(Outcome { names, rows: lines(&batches), batches, plan })
    }
}
