//! What the server says about its tables: `SHOW` and Flight SQL's lists.

use arrow::array::{RecordBatch, StringArray};
use arrow::compute::filter;
use arrow::compute::kernels::comparison::ilike;
use arrow::datatypes::SchemaRef;
use tideline_learner::Catalog;

use crate::sql::Show;
use crate::{Error, ErrorKind, rows, system};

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
