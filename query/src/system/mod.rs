//! Tables that the server makes up when they are read: `tideline.*`, and any other database of that kind.
//!
//! A [`SystemTable`] is a name, a schema and a function from a query's [`Reader`] to one batch. Planning,
//! `SHOW` and Flight SQL's lists all go by [`all`], so a table that is listed there is known everywhere.

mod analyze;
mod columns;
pub(crate) mod information;
mod queries;
mod replica;

use std::any::Any;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::internal_datafusion_err;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::logical_expr::{TableScan, TableSource};
use datafusion::physical_plan::ExecutionPlan;
use futures::future::BoxFuture;

pub(crate) use self::queries::{Arrival, Run};
pub use self::queries::{Queries, QueryReport, QueryState, QueryStatus, QueryTotals};
use crate::Error;
use crate::table::{Reader, Source};

/// The database of the replica's own tables.
const DATABASE: &str = "tideline";

/// One table whose rows are computed for each query.
#[derive(Clone, Copy)]
pub(crate) struct SystemTable {
    /// In lower case, like `name`.
    pub(crate) database: &'static str,
    pub(crate) name: &'static str,
    pub(crate) schema: fn() -> SchemaRef,
    pub(crate) rows: fn(&Reader) -> BoxFuture<'_, Result<RecordBatch, Error>>,
}

impl TableSource for SystemTable {
    fn schema(&self) -> SchemaRef {
        (self.schema)()
    }
}

/// Every system table.
pub(crate) fn all() -> impl Iterator<Item = &'static SystemTable> {
    [information::TABLES, queries::TABLES, replica::TABLES].into_iter().flatten()
}

pub(crate) fn find(database: &str, name: &str) -> Option<SystemTable> {
    all().find(|table| table.database == database && table.name == name).copied()
}

/// Reads the system table that `scan` names.
pub(crate) async fn scan(scan: &TableScan, source: &impl Source) -> Result<Arc<dyn ExecutionPlan>> {
    let table = (scan.source.as_ref() as &dyn Any).downcast_ref::<SystemTable>();
    let table = table.ok_or_else(|| internal_datafusion_err!("{} is of no known kind", scan.table_name))?;
    let rows = source.system(table).await?;
    Ok(MemorySourceConfig::try_new_exec(&[vec![rows]], table.schema(), scan.projection.clone())?)
}
