//! DDL statements, and the `TableInfo` that a `CREATE TABLE` describes.

use std::mem::take;

use datafusion::sql::sqlparser::ast::{
    ColumnDef, ColumnOption, CreateTable, Expr, ObjectType, SchemaName, Statement, TableConstraint,
};
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo};
use tideline_query::Error;

use super::{Evaluator, name_parts, refuse_rest, table_name, types, unsupported};
use crate::Result;
use crate::catalog::{Catalog, TableName};

/// Options that only spell out what we do anyway.
const DEFAULT_OPTIONS: &str = "ENGINE = InnoDB DEFAULT CHARSET CHARACTER SET utf8mb4 COLLATE utf8mb4_bin";
const MAX_NAME_CHARS: usize = 64;
const MAX_COLUMNS: usize = 1017;

pub enum Ddl {
    CreateDatabase { name: String, if_not_exists: bool },
    CreateTable { database: String, info: Box<TableInfo>, if_not_exists: bool },
    DropTables { names: Vec<TableName>, if_exists: bool },
    Truncate(TableName),
}

impl Ddl {
    /// Checks a statement that is not DML, a setting or transaction control.
    pub fn new(mut statement: Statement, database: &str, evaluator: &Evaluator) -> Result<Self> {
        let (ddl, expected) = match &mut statement {
            Statement::CreateDatabase { db_name: name, if_not_exists, .. }
            | Statement::CreateSchema { schema_name: SchemaName::Simple(name), if_not_exists, .. } => {
                let [only] = name_parts(name)[..] else {
                    return Err(Error::invalid(format!("{name} has a dot")));
                };
                let ddl =
                    Self::CreateDatabase { name: checked(only)?.into(), if_not_exists: take(if_not_exists) };
                (ddl, format!("CREATE DATABASE SCHEMA {name} {DEFAULT_OPTIONS}"))
            }
            Statement::CreateTable(create) => {
                let (name, if_not_exists) = (table_name(&create.name, database)?, create.if_not_exists);
                let info = Box::new(define_table(create.clone(), evaluator)?);
                return Ok(Self::CreateTable { database: name.database, info, if_not_exists });
            }
            Statement::Drop { object_type: ObjectType::Table, names, if_exists, .. } => {
                let names =
                    take(names).iter().map(|name| table_name(name, database)).collect::<Result<_>>()?;
                (Self::DropTables { names, if_exists: take(if_exists) }, "DROP TABLE".into())
            }
            Statement::Truncate(truncate) if truncate.table_names.len() == 1 => {
                let name = &truncate.table_names[0].name;
                (Self::Truncate(table_name(name, database)?), format!("TRUNCATE TABLE {name}"))
            }
            other => return Err(unsupported(Vec::from_iter(other.to_string().split(' ').take(2)).join(" "))),
        };
        refuse_rest(statement, &expected).map(|()| ddl)
    }

    pub async fn run(self, catalog: &Catalog) -> Result<()> {
        match self {
            Self::CreateDatabase { name, if_not_exists } => {
                catalog.create_database(&name, if_not_exists).await
            }
            Self::CreateTable { database, info, if_not_exists } => {
                let info = TableInfo { id: catalog.allocate_id().await?, ..*info };
                catalog.create_table(&database, info, if_not_exists).await
            }
            Self::DropTables { names, if_exists } => catalog.drop_tables(&names, if_exists).await,
            Self::Truncate(name) => catalog.truncate(&name).await,
        }
    }
}

/// The table that a statement describes, with no id yet. A primary key is always clustered.
pub fn define_table(mut create: CreateTable, evaluator: &Evaluator) -> Result<TableInfo> {
    let (definitions, constraints) = (take(&mut create.columns), take(&mut create.constraints));
    create.if_not_exists = false;
    refuse_rest(&create, &format!("CREATE TABLE {} () {DEFAULT_OPTIONS}", create.name))?;
    if !(1..=MAX_COLUMNS).contains(&definitions.len()) {
        return Err(Error::invalid(format!("a table has 1 to {MAX_COLUMNS} columns")));
    }
    let (mut columns, mut keys) = (Vec::<ColumnInfo>::new(), Vec::new());
    for (position, definition) in definitions.iter().enumerate() {
        let column = define_column(position as i64 + 1, definition, evaluator)?;
        if columns.iter().any(|other| other.name.lower == column.name.lower) {
            return Err(Error::invalid(format!("column {} is defined twice", column.name)));
        }
        keys.extend(column.field_type.has(FieldType::PRIMARY_KEY).then(|| vec![position]));
        columns.push(column);
    }
    for constraint in constraints {
        keys.push(primary_key(constraint, &columns)?);
    }
    let automatic = columns.iter().filter(|column| column.field_type.has(FieldType::AUTO_INCREMENT)).count();
    if keys.len() > 1 || automatic > 1 {
        return Err(Error::invalid("a table has at most one primary key and one AUTO_INCREMENT column"));
    }
    let name = table_name(&create.name, "")?.table;
    Ok(TableInfo::new(0, checked(&name)?, columns, &keys.concat()))
}

fn define_column(id: i64, definition: &ColumnDef, evaluator: &Evaluator) -> Result<ColumnInfo> {
    let mut column =
        ColumnInfo::new(id, checked(&definition.name.value)?, types::field_type(&definition.data_type)?);
    let mut default = None;
    for option in definition.options.iter().map(|each| &each.option) {
        let field = &mut column.field_type;
        match (option, option.to_string().to_uppercase().as_str()) {
            (ColumnOption::Default(expr), _) => default = Some(expr),
            (ColumnOption::Comment(_), _) | (_, "NULL") => {}
            (_, "NOT NULL") => field.flags |= FieldType::NOT_NULL,
            (_, "PRIMARY KEY") => field.flags |= FieldType::PRIMARY_KEY | FieldType::NOT_NULL,
            (_, "AUTO_INCREMENT") if field.is_integer() => {
                field.flags |= FieldType::AUTO_INCREMENT | FieldType::NOT_NULL
            }
            (_, "CHARACTER SET UTF8MB4" | "COLLATE UTF8MB4_BIN") if field.is_text() => {}
            _ => return Err(unsupported(format!("{option} on column {}", column.name))),
        }
    }
    if let Some(expr) = default {
        column.default = evaluator.default_text(&column, expr)?.map(Into::into);
    }
    Ok(column)
}

/// The positions of the key's columns. Any other constraint would need a secondary index or a check.
fn primary_key(constraint: TableConstraint, columns: &[ColumnInfo]) -> Result<Vec<usize>> {
    let TableConstraint::PrimaryKey(mut key) = constraint else { return Err(unsupported(constraint)) };
    let parts = take(&mut key.columns);
    key.name = None;
    refuse_rest(key, "PRIMARY KEY () USING BTREE")?;
    let mut positions = Vec::new();
    for part in parts {
        let (Expr::Identifier(name), None | Some(true)) = (&part.column.expr, part.column.options.asc) else {
            return Err(unsupported(format!("{part} in a primary key")));
        };
        let position = columns.iter().position(|column| column.name.matches(&name.value));
        let Some(position) = position.filter(|position| !positions.contains(position)) else {
            return Err(Error::invalid(format!("the primary key names {name} twice, or it is not a column")));
        };
        positions.push(position);
    }
    Ok(positions)
}

fn checked(name: &str) -> Result<&str> {
    if (1..=MAX_NAME_CHARS).contains(&name.chars().count()) {
        return Ok(name);
    }
    Err(Error::invalid(format!("a name has 1 to {MAX_NAME_CHARS} characters, unlike {name:?}")))
}
