//! The tables of `tests/sql/tables.sql`, in a store that holds them in one of several ways.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, UInt64Array, new_null_array};
use arrow::compute::concat;
use datafusion::sql::sqlparser::ast::{self, ColumnOption, SetExpr, Statement};
use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use tideline_codec::json::Json;
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};
use tideline_columnar::{HandleRange, TableId};

use super::fixture::Fixture;

pub(super) const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/sql");

pub(super) fn script() -> String {
    std::fs::read_to_string(format!("{FOLDER}/tables.sql")).unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    /// All in memory.
    Delta,
    /// All in stable files.
    Stable,
    /// Stable rows, some superseded or deleted by a flushed delta and by one in memory.
    Mixed,
    /// The same, after a checkpoint and a crash.
    Restarted,
}

pub(super) fn load(layout: Layout) -> Fixture {
    let mut fixture = Fixture::new(1 << 30);
    let statements = Parser::parse_sql(&MySqlDialect {}, &script()).unwrap();
    // Each stored column so far with its values, for the last table, which has them all side by side.
    let mut all: Vec<(&ast::ColumnDef, Vec<&ast::Expr>)> = Vec::new();
    for (id, statements) in (1..).zip(statements.chunks(2)) {
        let (name, columns) = match statements {
            [Statement::CreateTable(create), Statement::Insert(insert)] => {
                let SetExpr::Values(values) = &*insert.source.as_ref().unwrap().body else {
                    panic!("no VALUES")
                };
                let cells = |at: usize| values.rows.iter().filter_map(|row| row.content.get(at)).collect();
                (
                    &create.name,
                    Vec::from_iter(create.columns.iter().enumerate().map(|(at, it)| (it, cells(at)))),
                )
            }
            [Statement::CreateTable(create)] => (&create.name, all.clone()),
            _ => panic!("not a table and its rows"),
        };
        let declared = (1..).zip(&columns).map(|(id, (definition, _))| column(id, definition));
        let info = TableInfo::new(id, &name.to_string(), declared.collect(), &[0]);
        let null = ast::Expr::value(ast::Value::Null);
        let row = |at: usize| {
            Vec::from_iter(columns.iter().map(|(_, cells)| cells.get(at).copied().unwrap_or(&null).clone()))
        };
        fill(&fixture, &info, &Vec::from_iter((0..columns[0].1.len()).map(row)), layout);
        fixture.create(info);
        for (definition, cells) in columns {
            if !cells.is_empty() && all.iter().all(|(known, _)| known.name != definition.name) {
                all.push((definition, cells));
            }
        }
    }
    if layout == Layout::Restarted {
        fixture.flush();
        fixture = fixture.restart();
    }
    fixture
}

/// A row's key is its position, from 1.
fn fill(fixture: &Fixture, info: &TableInfo, rows: &[Vec<ast::Expr>], layout: Layout) {
    let versions = |ts, deleted, keys_and_rows: Vec<(usize, usize)>| {
        let array = |(at, column): (usize, &ColumnInfo)| {
            let cells: Vec<_> = keys_and_rows.iter().map(|(_, row)| cell(column, &rows[*row][at])).collect();
            concat(&Vec::from_iter(cells.iter().map(AsRef::as_ref))).unwrap()
        };
        let mut arrays: Vec<_> =
            info.columns.iter().filter(|it| !it.is_virtual()).enumerate().map(array).collect();
        let keys: Vec<_> = keys_and_rows.iter().map(|(key, _)| *key as i64 + 1).collect();
        arrays[0] = Arc::new(Int64Array::from(keys.clone()));
        Fixture::versions(ts, &keys, deleted, &arrays)
    };
    let right = |keep: fn(&usize) -> bool| (0..rows.len()).filter(keep).map(|at| (at, at)).collect();
    let (store, table) = (&fixture.source.store, TableId(info.id));
    let install = |versions| {
        let mut stager = store.stage(table);
        stager.push(versions).unwrap();
        store.replace(table, &HandleRange::all(), Some(stager.finish().unwrap()));
    };
    match layout {
        Layout::Delta => store.apply(table, versions(10, false, right(|_| true))).unwrap(),
        Layout::Stable => install(versions(10, false, right(|_| true))),
        Layout::Mixed | Layout::Restarted => {
            // Two rows in three start with another's values, and one row is there only to be deleted.
            let first = (0..=rows.len()).map(|at| (at, (at + usize::from(at % 3 > 0)) % rows.len()));
            install(versions(10, false, first.collect()));
            store.apply(table, versions(20, false, right(|at| at % 3 == 1))).unwrap();
            fixture.flush();
            store.apply(table, versions(30, false, right(|at| at % 3 == 2))).unwrap();
            store.apply(table, versions(40, true, vec![(rows.len(), 0)])).unwrap();
        }
    }
    assert_eq!(store.stats(table).delta_rows == 0, layout == Layout::Stable);
}

fn column(id: i64, definition: &ast::ColumnDef) -> ColumnInfo {
    let written = definition.data_type.to_string();
    let (name, sizes) = written.split_once('(').unwrap_or((&written, ""));
    let sizes: Vec<_> = sizes
        .split([',', ')'])
        .map(|size| size.trim().trim_matches('\''))
        .filter(|it| !it.is_empty())
        .collect();
    let code = (0..=u8::MAX)
        .map(TypeCode)
        .find(|code| name.replace("BINARY", "CHAR").split(' ').next() == Some(&code.to_string()));
    let size = |at: usize| sizes.get(at).and_then(|size| size.parse().ok());
    let mut field = match FieldType::new(code.unwrap()) {
        field if [TypeCode::ENUM, TypeCode::SET].contains(&field.code) => FieldType {
            elements: sizes.iter().map(|it| it.to_string()).collect(),
            code: field.code,
            ..FieldType::new(TypeCode::CHAR)
        },
        field if name.contains("TIME") => field.sized(-1, size(0).unwrap_or(0)),
        field if name.contains("BINARY") => field.sized(size(0).unwrap(), 0).binary(),
        field => field.sized(size(0).unwrap_or(-1), size(1).unwrap_or(0)),
    }
    .with(if name.ends_with("UNSIGNED") { FieldType::UNSIGNED } else { 0 });
    let mut generated_expr_string = String::new();
    for option in &definition.options {
        match &option.option {
            ColumnOption::NotNull => field.flags |= FieldType::NOT_NULL,
            ColumnOption::Collation(name) => field.collation = name.to_string(),
            ColumnOption::Generated { generation_expr: Some(expr), .. } => {
                generated_expr_string = expr.to_string()
            }
            _ => {}
        }
    }
    ColumnInfo { generated_expr_string, ..ColumnInfo::new(id, &definition.name.value, field) }
}

/// One row of the stored type. Most are read as a column's default is.
fn cell(column: &ColumnInfo, written: &ast::Expr) -> ArrayRef {
    let text = match written {
        ast::Expr::Value(value) if value.value == ast::Value::Null => {
            return new_null_array(&column.stored_type(), 1);
        }
        ast::Expr::Value(value) => value.value.clone().into_string().unwrap_or(value.to_string()),
        negative => negative.to_string(),
    };
    match column.field_type.code {
        TypeCode::JSON => {
            Arc::new(BinaryArray::from_vec(vec![&Json::parse(&text).unwrap().encode().unwrap()]))
        }
        TypeCode::BIT => Arc::new(UInt64Array::from(vec![text.parse::<u64>().unwrap()])),
        _ => ColumnInfo { origin_default: Some(text.into()), version: 1, ..column.clone() }
            .fill()
            .unwrap()
            .unwrap(),
    }
}
