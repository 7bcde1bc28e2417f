//! `information_schema`: the databases, tables, views and columns that a query can use, as TiDB describes them.

use std::sync::Arc;

use arrow::array::RecordBatch;
use tideline_codec::schema::{ColumnInfo, FieldType, State, TableInfo, TypeCode};
use tideline_learner::{Catalog, Table};

use super::SystemTable;
use super::columns::Columns;
use crate::listing::{self, CATALOG};

const DATABASE: &str = "information_schema";

macro_rules! of_catalog {
    ($rows:ident) => {
        SystemTable {
            database: DATABASE,
            name: stringify!($rows),
            schema: || $rows(&Catalog::default()).schema(),
            rows: |reader| Box::pin(async { Ok($rows(&*reader.snapshot.catalog().await?)) }),
        }
    };
}

pub(super) const TABLES: &[SystemTable] =
    &[of_catalog!(schemata), of_catalog!(tables), of_catalog!(views), of_catalog!(columns)];

fn schemata(catalog: &Catalog) -> RecordBatch {
    Columns::of(&listing::databases(catalog))
        .with("CATALOG_NAME", |_| CATALOG)
        .with("SCHEMA_NAME", |name| name.as_str())
        .finish()
}

impl<'a, R> Columns<'a, R> {
    fn with_names(self, table: impl Fn(&'a R) -> &'a Table) -> Self {
        self.with("TABLE_CATALOG", |_| CATALOG)
            .with("TABLE_SCHEMA", |row| table(row).database.as_str())
            .with("TABLE_NAME", |row| table(row).info.name.original.as_str())
    }
}

fn tables(catalog: &Catalog) -> RecordBatch {
    Columns::of(&Vec::from_iter(listing::queryable(catalog)))
        .with_names(|table| table)
        .with("TABLE_TYPE", |table| listing::kind(&table.info))
        .with("TABLE_COLLATION", |table| {
            Some(table.info.collate.as_str()).filter(|_| table.info.view.is_none())
        })
        .with("TIDB_TABLE_ID", |table| table.info.id)
        .finish()
}

fn views(catalog: &Catalog) -> RecordBatch {
    let views: Vec<_> =
        catalog.views().filter_map(|table| Some((table, table.info.view.as_ref()?))).collect();
    Columns::of(&views)
        .with_names(|(table, _)| table)
        .with("VIEW_DEFINITION", |(_, view)| view.select.as_str())
        .finish()
}

/// A view's columns are left out, since TiDB does not store their types.
fn columns(catalog: &Catalog) -> RecordBatch {
    let tables = listing::queryable(catalog).filter(|table| table.info.view.is_none());
    let rows: Vec<_> = tables.flat_map(Described::all).collect();
    Columns::of(&rows)
        .with_names(|it| it.table)
        .with("COLUMN_NAME", |it| it.column.name.original.as_str())
        .with("ORDINAL_POSITION", |it| it.position)
        .with("COLUMN_DEFAULT", Described::default)
        .with("IS_NULLABLE", Described::nullable)
        .with("DATA_TYPE", |it| it.type_name.as_str())
        .with("CHARACTER_MAXIMUM_LENGTH", |it| {
            Some(it.declared().length).filter(|_| it.declared().is_string())
        })
        .with("NUMERIC_PRECISION", |it| precision(it.declared()))
        .with("NUMERIC_SCALE", |it| {
            it.scale(&[TypeCode::DECIMAL]).or(it.declared().is_integer().then_some(0))
        })
        .with("DATETIME_PRECISION", |it| it.scale(&[TypeCode::DATETIME, TypeCode::TIMESTAMP, TypeCode::TIME]))
        .with("CHARACTER_SET_NAME", |it| it.collation().map(|_| it.declared().charset.as_str()))
        .with("COLLATION_NAME", Described::collation)
        .with("COLUMN_TYPE", |it| it.full_type.as_str())
        .with("COLUMN_KEY", Described::key)
        .with("EXTRA", Described::extra)
        .with("GENERATION_EXPRESSION", |it| it.column.generated_expr_string.as_str())
        .finish()
}

/// `SHOW [FULL] COLUMNS`.
pub(crate) fn show_columns(table: &Arc<Table>, is_full: bool) -> RecordBatch {
    let rows = Vec::from_iter(Described::all(table));
    let first = Columns::of(&rows)
        .with("Field", |it| it.column.name.original.as_str())
        .with("Type", |it| it.full_type.as_str());
    (if is_full { first.with("Collation", Described::collation) } else { first })
        .with("Null", Described::nullable)
        .with("Key", Described::key)
        .with("Default", Described::default)
        .with("Extra", Described::extra)
        .finish()
}

struct Described<'a> {
    table: &'a Table,
    column: &'a ColumnInfo,
    position: i64,
    type_name: String,
    full_type: String,
}

impl<'a> Described<'a> {
    fn all(table: &'a Arc<Table>) -> impl Iterator<Item = Self> {
        table.info.public_columns().zip(1..).map(|(column, position)| {
            let type_name = type_name(&column.field_type);
            Self { table, column, position, full_type: full_type(&type_name, &column.field_type), type_name }
        })
    }

    fn declared(&self) -> &FieldType {
        &self.column.field_type
    }

    fn scale(&self, types: &[TypeCode]) -> Option<i64> {
        types.contains(&self.declared().code).then_some(self.declared().scale.max(0))
    }

    fn default(&self) -> Option<&str> {
        self.column.default.as_ref()?.as_str()
    }

    fn nullable(&self) -> &str {
        if self.column.is_nullable() { "YES" } else { "NO" }
    }

    fn collation(&self) -> Option<&str> {
        let has_one =
            self.declared().is_text() || [TypeCode::ENUM, TypeCode::SET].contains(&self.declared().code);
        has_one.then_some(&self.declared().collation)
    }

    fn key(&self) -> &str {
        let TableInfo { indexes, .. } = &self.table.info;
        let leads = || {
            indexes.iter().filter(|it| {
                it.state == State::PUBLIC && it.columns.first().is_some_and(|it| it.name == self.column.name)
            })
        };
        match () {
            () if self.declared().has(FieldType::PRIMARY_KEY) => "PRI",
            () if leads().any(|index| index.is_unique && index.columns.len() == 1) => "UNI",
            () if leads().next().is_some() => "MUL",
            () => "",
        }
    }

    fn extra(&self) -> &str {
        match () {
            () if self.declared().has(FieldType::AUTO_INCREMENT) => "auto_increment",
            () if self.column.is_virtual() => "VIRTUAL GENERATED",
            () if self.column.generated_stored => "STORED GENERATED",
            () => "",
        }
    }
}

fn type_name(declared: &FieldType) -> String {
    let name = declared.code.to_string().to_lowercase().replace("var_string", "varchar");
    if declared.is_string() && !declared.is_text() {
        name.replace("char", "binary").replace("text", "blob")
    } else {
        name
    }
}

/// Such as `decimal(10,2) unsigned`.
fn full_type(name: &str, declared: &FieldType) -> String {
    let FieldType { length, scale, .. } = *declared;
    let quoted = |element: &String| format!("'{}'", element.replace('\'', "''"));
    let size = match declared.code {
        TypeCode::DECIMAL => format!("({},{})", precision(declared).unwrap_or(length), scale.max(0)),
        TypeCode::ENUM | TypeCode::SET => {
            format!("({})", Vec::from_iter(declared.elements.iter().map(quoted)).join(","))
        }
        TypeCode::DATETIME | TypeCode::TIMESTAMP | TypeCode::TIME if scale > 0 => format!("({scale})"),
        TypeCode::CHAR | TypeCode::VARCHAR | TypeCode::VAR_STRING | TypeCode::BIT | TypeCode::VECTOR
            if length >= 0 =>
        {
            format!("({length})")
        }
        TypeCode::TINYINT if length == 1 => "(1)".into(),
        _ => String::new(),
    };
    let is_unsigned =
        declared.has(FieldType::UNSIGNED) && ![TypeCode::BIT, TypeCode::YEAR].contains(&declared.code);
    format!("{name}{size}{}", if is_unsigned { " unsigned" } else { "" })
}

fn precision(declared: &FieldType) -> Option<i64> {
    match (declared.code, declared.integer_bits()) {
        (_, Some(bits)) => Some(
            i64::from((u64::MAX >> (64 - bits + u32::from(!declared.has(FieldType::UNSIGNED)))).ilog10()) + 1,
        ),
        (TypeCode::DECIMAL, _) => Some(if declared.length > 0 { declared.length } else { 10 }),
        (TypeCode::BIT, _) => Some(declared.length),
        (TypeCode::FLOAT, _) => Some(12),
        (TypeCode::DOUBLE, _) => Some(22),
        _ => None,
    }
}
