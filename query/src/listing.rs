//! What the server says about its tables: `SHOW`, Flight SQL's lists, and `tideline.tables`.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, UInt64Array};
use arrow::compute::filter;
use arrow::compute::kernels::comparison::ilike;
use arrow::datatypes::SchemaRef;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::logical_expr::TableSource;
use datafusion::physical_plan::ExecutionPlan;
use tideline_learner::{Catalog, TableStatus};

use crate::sql::Show;
use crate::{Error, ErrorKind, rows};

/// The name of the only catalog, as in MySQL.
pub(crate) const CATALOG: &str = "def";
pub(crate) const SYSTEM_DATABASE: &str = "tideline";
pub(crate) const STATUS_TABLE: &str = "tables";

/// A table that can be queried.
pub(crate) struct Listed {
    pub(crate) database: String,
    pub(crate) name: String,
    pub(crate) schema: SchemaRef,
}

pub(crate) fn databases(catalog: &Catalog) -> Vec<String> {
    let mut names: Vec<_> = catalog.databases().map(str::to_owned).collect();
    names.push(SYSTEM_DATABASE.into());
    names.sort();
    names.dedup();
    names
}

/// A database's name as it was declared.
pub(crate) fn database(catalog: &Catalog, name: &str) -> Result<String, Error> {
    let found = databases(catalog).into_iter().find(|each| each.to_lowercase() == name.to_lowercase());
    found.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("database {name} does not exist")))
}

pub(crate) fn tables(catalog: &Catalog) -> impl Iterator<Item = Listed> {
    let replicated = catalog.tables().filter(|table| table.replicated).map(|table| Listed {
        database: table.database.clone(),
        name: table.info.name.original.clone(),
        schema: rows::schema(&table.info),
    });
    replicated.chain([Listed {
        database: SYSTEM_DATABASE.into(),
        name: STATUS_TABLE.into(),
        schema: StatusTable.schema(),
    }])
}

pub(crate) fn show(show: &Show, current_database: &str, catalog: &Catalog) -> Result<RecordBatch, Error> {
    let (heading, mut names, like) = match show {
        Show::Databases { like } => ("Database".to_owned(), databases(catalog), like),
        Show::Tables { database: named, like } => {
            let database = database(catalog, named.as_deref().unwrap_or(current_database))?;
            let names = tables(catalog).filter(|table| table.database == database).map(|table| table.name);
            (format!("Tables_in_{database}"), names.collect(), like)
        }
    };
    names.sort();
    let names = StringArray::from(names);
    let wanted = ilike(&names, &StringArray::new_scalar(like.as_deref().unwrap_or("%")))?;
    Ok(RecordBatch::try_from_iter([(heading, filter(&names, &wanted)?)])?)
}

/// `tideline.tables`: how far the replication of each table has come.
pub(crate) struct StatusTable;

impl StatusTable {
    pub(crate) fn scan(
        tables: &[TableStatus],
        projection: Option<Vec<usize>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(MemorySourceConfig::try_new_exec(&[vec![Self::batch(tables)]], Self.schema(), projection)?)
    }

    fn batch(tables: &[TableStatus]) -> RecordBatch {
        let each = || tables.iter();
        let columns: [(_, ArrayRef, _); _] = [
            ("table_schema", Arc::new(StringArray::from_iter_values(each().map(|t| &t.table_schema))), false),
            ("table_name", Arc::new(StringArray::from_iter_values(each().map(|t| &t.table_name))), false),
            ("table_id", Arc::new(Int64Array::from_iter_values(each().map(|t| t.table_id))), false),
            ("regions", Arc::new(UInt64Array::from_iter_values(each().map(|t| t.regions as u64))), false),
            ("progress", Arc::new(Float64Array::from_iter_values(each().map(|t| t.progress))), false),
            ("safe_ts", Arc::new(UInt64Array::from_iter_values(each().map(|t| t.safe_ts.0))), false),
            (
                "lag",
                Arc::new(Float64Array::from_iter(each().map(|t| t.lag.map(|lag| lag.as_secs_f64())))),
                true,
            ),
            ("rows", Arc::new(UInt64Array::from_iter_values(each().map(|t| t.rows))), false),
            ("error", Arc::new(StringArray::from_iter(each().map(|t| t.error.as_deref()))), true),
        ];
        RecordBatch::try_from_iter_with_nullable(columns).expect("the columns have one length")
    }
}

impl TableSource for StatusTable {
    fn schema(&self) -> SchemaRef {
        static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| StatusTable::batch(&[]).schema());
        SCHEMA.clone()
    }
}
