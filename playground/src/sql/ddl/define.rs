//! The `TableInfo` that a `CREATE TABLE` describes.

use std::mem::take;

use datafusion::sql::sqlparser::ast::{
    self, ColumnOption, CreateTable, Expr, GeneratedExpressionMode, Ident, TableConstraint,
};
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};
use tideline_query::Error;

use crate::Result;
use crate::sql::{Evaluator, refuse_rest, sql_text, table_name, types, unsupported};

const MAX_NAME_CHARS: usize = 64;
const MAX_COLUMNS: usize = 1017;

/// The table that a statement describes, with no id yet. A primary key is always clustered.
pub fn define_table(
    mut create: CreateTable,
    database_collation: &str,
    evaluator: &Evaluator,
) -> Result<TableInfo> {
    let (definitions, constraints) = (take(&mut create.columns), take(&mut create.constraints));
    let (charset, collate) =
        types::charset(&take(&mut create.table_options).to_string(), database_collation)?;
    refuse_rest(&create, &format!("CREATE TABLE {} ()", create.name))?;
    let (mut columns, mut keys) = (Vec::<ColumnInfo>::new(), Vec::new());
    for (position, definition) in definitions.into_iter().enumerate() {
        let options = Vec::from_iter(definition.options.into_iter().map(|each| each.option));
        let column = define_column(&definition.name, &definition.data_type, &options, &collate, evaluator)?;
        keys.extend(column.field_type.has(FieldType::PRIMARY_KEY).then(|| vec![(position, -1)]));
        columns.push(ColumnInfo { id: position as i64 + 1, ..column });
    }
    for constraint in constraints {
        keys.push(primary_key(constraint, &columns)?);
    }
    if keys.len() > 1 {
        return Err(Error::invalid("a table has at most one primary key"));
    }
    let (positions, prefixes): (Vec<_>, Vec<_>) = keys.concat().into_iter().unzip();
    let name = table_name(&create.name, "")?.table;
    let mut table = TableInfo { charset, collate, ..TableInfo::new(0, checked(&name)?, columns, &positions) };
    let parts = table.indexes.iter_mut().flat_map(|index| &mut index.columns);
    parts.zip(prefixes).for_each(|(part, prefix)| part.length = prefix);
    check_columns(&table, evaluator).map(|()| table)
}

/// What must hold of a table's columns together.
pub fn check_columns(table: &TableInfo, evaluator: &Evaluator) -> Result<()> {
    let columns = &table.columns;
    if !(1..=MAX_COLUMNS).contains(&columns.len()) {
        return Err(Error::invalid(format!("a table has 1 to {MAX_COLUMNS} columns")));
    }
    if columns.iter().filter(|column| column.field_type.has(FieldType::AUTO_INCREMENT)).count() > 1 {
        return Err(Error::invalid("a table has at most one AUTO_INCREMENT column"));
    }
    for (position, column) in columns.iter().enumerate() {
        let (field, name) = (&column.field_type, &column.name);
        if columns[..position].iter().any(|other| other.name.lower == name.lower) {
            return Err(Error::invalid(format!("column {name} is defined twice")));
        }
        let is_no_key = column.is_virtual() || matches!(field.code, TypeCode::JSON | TypeCode::VECTOR);
        if is_no_key && field.has(FieldType::PRIMARY_KEY) {
            return Err(Error::invalid(format!("column {name} cannot be in a primary key")));
        }
        if column.generated_stored {
            let expr = evaluator.plan(&crate::sql::parse_expr(&column.generated_expr_string)?, table)?;
            let mut later = columns[position..].iter().filter(|other| other.generated_stored);
            if later.any(|other| expr.column_refs().iter().any(|named| named.name == other.name.lower)) {
                return Err(Error::invalid(format!(
                    "column {name} uses a generated column that is not before it"
                )));
            }
            evaluator.compile(expr, table)?;
        }
    }
    Ok(())
}

/// A public column with no id yet.
pub fn define_column(
    name: &Ident,
    data_type: &ast::DataType,
    options: &[ColumnOption],
    table_collation: &str,
    evaluator: &Evaluator,
) -> Result<ColumnInfo> {
    let mut column = ColumnInfo::new(0, checked(&name.value)?, types::field_type(data_type)?);
    let has_charset = column.field_type.charset != "binary";
    let (mut default, mut charset) = (None, String::new());
    for option in options {
        let field = &mut column.field_type;
        match (option, option.to_string().to_uppercase().as_str()) {
            (ColumnOption::Default(expr), _) => default = Some(expr),
            (ColumnOption::Comment(_), _) | (_, "NULL") => {}
            (ColumnOption::CharacterSet(_) | ColumnOption::Collation(_), text) if has_charset => {
                charset = format!("{charset} {text}");
            }
            (ColumnOption::Generated { generation_expr: Some(expr), generation_expr_mode: mode, .. }, _) => {
                column.generated_expr_string = sql_text(expr.clone());
                column.generated_stored = *mode == Some(GeneratedExpressionMode::Stored);
            }
            (_, "NOT NULL") => field.flags |= FieldType::NOT_NULL,
            (_, "PRIMARY KEY") => field.flags |= FieldType::PRIMARY_KEY | FieldType::NOT_NULL,
            (_, "AUTO_INCREMENT") if field.is_integer() => {
                field.flags |= FieldType::AUTO_INCREMENT | FieldType::NOT_NULL
            }
            _ => return Err(unsupported(format!("{option} on column {}", column.name))),
        }
    }
    if has_charset {
        (column.field_type.charset, column.field_type.collation) = types::charset(&charset, table_collation)?;
    }
    if let Some(expr) = default {
        column.default = evaluator.default_text(&column, expr)?.map(Into::into);
    }
    Ok(column)
}

/// The position of each of the key's columns, and the length of its prefix or -1. Any other constraint would
/// need a secondary index or a check.
fn primary_key(constraint: TableConstraint, columns: &[ColumnInfo]) -> Result<Vec<(usize, i64)>> {
    let TableConstraint::PrimaryKey(mut key) = constraint else { return Err(unsupported(constraint)) };
    let parts = take(&mut key.columns);
    key.name = None;
    refuse_rest(key, "PRIMARY KEY () USING BTREE")?;
    let mut found: Vec<(usize, i64)> = Vec::new();
    for part in parts {
        let named = match (&part.column.expr, part.column.options.asc) {
            (Expr::Identifier(name), None | Some(true)) => Some((name, -1)),
            (Expr::Function(call), None | Some(true)) => {
                let length = call.args.to_string().trim_matches(['(', ')']).parse::<i64>().ok();
                call.name.0[0].as_ident().zip(length.filter(|length| *length > 0))
            }
            _ => None,
        };
        let (name, prefix) = named.ok_or_else(|| unsupported(format!("{part} in a primary key")))?;
        let position = columns.iter().position(|column| column.name.matches(&name.value));
        let Some(position) = position.filter(|position| found.iter().all(|(other, _)| other != position))
        else {
            return Err(Error::invalid(format!("the primary key names {name} twice, or it is not a column")));
        };
        if prefix > 0 && !columns[position].field_type.is_string() {
            return Err(Error::invalid(format!("column {name} is no string, and has no prefix")));
        }
        found.push((position, prefix));
    }
    Ok(found)
}

/// Gives each column its position as its offset, in the primary key too.
pub fn renumber(table: &mut TableInfo) {
    for (offset, column) in (0..).zip(&mut table.columns) {
        column.offset = offset;
        let parts = table.indexes.iter_mut().flat_map(|index| &mut index.columns);
        parts.filter(|part| part.name.lower == column.name.lower).for_each(|part| part.offset = offset);
    }
}

pub fn checked(name: &str) -> Result<&str> {
    if (1..=MAX_NAME_CHARS).contains(&name.chars().count()) {
        return Ok(name);
    }
    Err(Error::invalid(format!("a name has 1 to {MAX_NAME_CHARS} characters, unlike {name:?}")))
}
