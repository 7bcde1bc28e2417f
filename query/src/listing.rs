//! What the server says about its tables: `SHOW` and Flight SQL's lists.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::compute::filter_record_batch;
use arrow::compute::kernels::comparison::ilike;
use arrow::datatypes::SchemaRef;
use tideline_codec::schema::TableInfo;
use tideline_learner::{Catalog, Table};

use crate::session::Scope;
use crate::sql::{Show, Subject};
use crate::{Error, ErrorKind, Settings, rows, system};

/// The name of the only catalog, as in MySQL.
pub(crate) const CATALOG: &str = "def";

/// A table that can be queried.
pub(crate) struct Listed {
    pub(crate) database: String,
    pub(crate) name: String,
    pub(crate) schema: SchemaRef,
}

pub(crate) fn databases(catalog: &Catalog) -> Vec<String> {
    let mut names: Vec<_> = catalog.databases().map(str::to_owned).collect();
    names.extend(system::all().map(|table| table.database.into()));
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
        schema: rows::schema(&table.info, &Default::default()),
    });
    replicated.chain(system::all().map(|table| Listed {
        database: table.database.into(),
        name: table.name.into(),
        schema: (table.schema)(),
    }))
}

/// The cluster's tables and views that a query can read.
pub(crate) fn queryable(catalog: &Catalog) -> impl Iterator<Item = &Arc<Table>> {
    catalog.tables().filter(|table| table.replicated).chain(catalog.views())
}

pub(crate) fn kind(table: &TableInfo) -> &'static str {
    if table.view.is_some() { "VIEW" } else { "BASE TABLE" }
}

pub(crate) fn show(show: &Show, scope: &Scope, catalog: &Catalog) -> Result<RecordBatch, Error> {
    let named = |name: &Option<String>| database(catalog, name.as_deref().unwrap_or(&scope.database));
    let listing = match &show.subject {
        Subject::Databases => sorted(["Database"], databases(catalog).into_iter().map(|name| [name]))?,
        Subject::Tables { database, is_full } => {
            let database = named(database)?;
            let ours = queryable(catalog).filter(|table| table.database == database);
            let ours = ours.map(|table| (table.info.name.original.as_str(), kind(&table.info)));
            let system = system::all()
                .filter(|table| table.database == database)
                .map(|table| (table.name, "SYSTEM VIEW"));
            let rows = ours.chain(system).map(|(name, kind)| [name.into(), kind.into()]);
            sorted([&format!("Tables_in_{database}"), "Table_type"], rows)?
                .project(&[0, 1][..=usize::from(*is_full)])?
        }
        Subject::Columns { database, table, is_full } => {
            let database = named(database)?;
            match catalog.table(&database, table) {
                Some(table) => system::information::show_columns(table, *is_full),
                None if catalog.view(&database, table).is_some()
                    || system::find(&database, &table.to_lowercase()).is_some() =>
                {
                    return Err(Error::unsupported(
                        "SHOW COLUMNS of a view is not supported; select from it with LIMIT 0",
                    ));
                }
                None => {
                    return Err(Error::new(
                        ErrorKind::NotFound,
                        format!("table {database}.{table} does not exist"),
                    ));
                }
            }
        }
        Subject::Variables => {
            let row = |name: &str| Some([name.into(), scope.settings.variable(name)?.to_string()]);
            sorted(["Variable_name", "Value"], Settings::names().filter_map(row))?
        }
    };
    let pattern = StringArray::new_scalar(show.like.as_deref().unwrap_or("%"));
    Ok(filter_record_batch(&listing, &ilike(listing.column(0), &pattern)?)?)
}

fn sorted<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<RecordBatch, Error> {
    let mut rows = Vec::from_iter(rows);
    rows.sort();
    let column =
        |at: usize| Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row[at]))) as ArrayRef;
    Ok(RecordBatch::try_from_iter(headings.into_iter().zip((0..N).map(column)))?)
}
