//! A planner over a store in memory, with a gate that lets everything through.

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

use crate::plan::{Planner, Tables};
use crate::scan::ScanInput;
use crate::sql::Statement;
use crate::system::SystemTable;
use crate::table::{Request, Source};
use crate::{Error, Session};

pub(super) const READ_TS: Timestamp = Timestamp(100);

pub(super) struct Fixture {
    pub(super) planner: Planner,
    pub(super) session: Session,
    pub(super) source: Ungated,
    pub(super) tables: Vec<Arc<Table>>,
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
        let store = Store::open(Arc::new(MemoryFiles::default()), [], Config::default()).unwrap();
        Self {
            planner: Planner::new(2, memory_limit).unwrap(),
            session: Session::new("test"),
            source: Ungated { store: Arc::new(store), asked: Arc::default() },
            tables: Vec::new(),
        }
    }

    pub(super) fn create(&mut self, info: TableInfo) {
        self.tables.push(Arc::new(Table { database: "test".into(), info, replicated: true }));
    }

    /// Commits rows whose columns, in their stored types, have the ids 1, 2 and so on.
    pub(super) fn commit(&self, table: i64, ts: u64, keys: &[i64], deleted: bool, columns: &[ArrayRef]) {
        let column = |(id, values): (i64, &ArrayRef)| Column {
            id: ColumnId(id),
            values: values.clone(),
            absent: None,
        };
        let versions = Versions {
            handles: BinaryArray::from_iter_values(keys.iter().map(|key| int_handle(*key))),
            commit_ts: vec![Timestamp(ts); keys.len()],
            deleted: BooleanBuffer::collect_bool(keys.len(), |_| deleted),
            columns: (1..).zip(columns).map(column).collect(),
        };
        self.source.store.apply(TableId(table), versions).unwrap();
    }

    /// Ends the current pack, by writing it to a file.
    pub(super) fn flush(&self) {
        let mut cut = self.source.store.freeze();
        cut.write().unwrap();
        cut.committed();
    }

    pub(super) async fn run(&self, sql: &str) -> Result<Outcome, Error> {
        let Statement::Query(query) = Statement::parse(sql)? else { panic!("not a query: {sql}") };
        let planned = self.planner.logical(&query, &self.session.scope(), &self.tables)?;
        let plan = self.planner.physical(&planned.plan, self.source.clone()).await?;
        let batches: Vec<_> = self.planner.execute(plan.clone())?.try_collect().await?;
        let names = planned.schema.fields().iter().map(|field| field.name().clone()).collect();
        Ok(Outcome { names, rows: lines(&batches), plan })
    }
}
