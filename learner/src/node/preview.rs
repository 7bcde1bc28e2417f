//! What a replica would keep, worked out from the schema without joining the cluster.

use std::sync::Arc;

use tideline_cluster::{Kv, Pd};
use tideline_codec::schema::ColumnInfo;
use tideline_columnar::TableId;

use crate::schema::Schemas;
use crate::{Layouts, Result, Table, TableFilter};

/// One table that a filter matches.
#[derive(Debug)]
pub struct TablePreview {
    /// `database.table`.
    pub name: String,
    /// Its own id, or those of its partitions.
    pub physical_ids: Vec<i64>,
    /// The columns that queries cannot read, each as `name (why)`.
    pub unsupported_columns: Vec<String>,
    /// Why none of it could be served.
    pub error: Option<String>,
}

/// The tables that `filter` matches now, in id order.
pub async fn preview(pd: &Pd, filter: TableFilter) -> Result<Vec<TablePreview>> {
    let layouts = Arc::<Layouts>::default();
    let catalog = Schemas::new(Kv::new(pd.clone()), filter, layouts.clone()).refresh().await?;
    let describe = |table: &Arc<Table>| {
        let physical_ids = table.info.physical_ids();
        TablePreview {
            name: table.qualified_name(),
            unsupported_columns: table.info.public_columns().filter_map(unsupported).collect(),
            error: physical_ids.iter().find_map(|id| layouts.check(TableId(*id), &table.info).err()),
            physical_ids,
        }
    };
    Ok(catalog.replicated().map(describe).collect())
}

fn unsupported(column: &ColumnInfo) -> Option<String> {
    let why = match column.shown_type() {
        Some(_) => format!("its default: {}", column.fill().err()?),
        // Queries compute it, or refuse it by name.
        None if column.is_virtual() => return None,
        None => column.field_type.code.to_string(),
    };
    Some(format!("{} ({why})", column.name))
}
