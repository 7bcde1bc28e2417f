//! The `sqllogictest` files of `tests/sql`, whose results a real MySQL gave.
//!
//! A record under `skipif mysql` is written by hand: it is a refusal, or a place where TiDB differs from MySQL.

use std::path::PathBuf;

use sqllogictest::{Condition, DefaultColumnType, ExpectedError, QueryExpect, Record, SortMode};

use super::oracle;
use super::tables::{FOLDER, Layout, load};
use crate::sql::{Change, Statement};
use crate::{ErrorKind, Session};

const LEAST_RECORDED_QUERIES: usize = 1000;

fn files() -> Vec<(PathBuf, Vec<Record<DefaultColumnType>>)> {
    let entries = std::fs::read_dir(FOLDER).unwrap();
    let paths = entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|it| it == "slt"));
    paths.map(|path| (path.clone(), sqllogictest::parse_file(path).unwrap())).collect()
}

fn is_recorded(conditions: &[Condition]) -> bool {
    !conditions.contains(&Condition::SkipIf { label: "mysql".into() })
}

async fn check(layout: Layout) {
    let (mut fixture, mut failures, mut recorded) = (load(layout), Vec::new(), 0);
    for (_, records) in files() {
        fixture.session = Session::new("test");
        for record in records {
            match record {
                Record::Statement { sql, .. } => {
                    let Ok(Statement::Change(Change::Set(settings))) = Statement::parse(&sql) else {
                        panic!("no SET: {sql}")
                    };
                    settings.iter().for_each(|setting| setting.apply(&mut fixture.session.settings).unwrap());
                }
                Record::Query { loc, conditions, sql, expected, .. } => {
                    recorded += usize::from(is_recorded(&conditions));
                    let outcome = fixture.run(&sql).await;
                    let is_right = match (&outcome, &expected) {
                        (Ok(outcome), QueryExpect::Results { results, sort_mode, .. }) => {
                            outcome.agrees(&sql, results, sort_mode.is_none())
                        }
                        (Err(error), QueryExpect::Error(expected)) => {
                            error.kind != ErrorKind::Internal && expected.is_match(&error.message, None)
                        }
                        _ => false,
                    };
                    if !is_right {
                        failures.push(format!("{loc}: {sql}\n  gave {:?}", outcome.map(|it| it.printed())));
                    }
                }
                _ => {}
            }
        }
    }
    assert!(
        failures.is_empty(),
        "{} failures with {layout:?} rows:\n{}",
        failures.len(),
        failures.join("\n")
    );
    assert!(recorded >= LEAST_RECORDED_QUERIES, "only {recorded} queries");
}

#[tokio::test]
async fn over_delta_rows() {
    check(Layout::Delta).await;
}

#[tokio::test]
async fn over_stable_rows() {
    check(Layout::Stable).await;
}

#[tokio::test]
async fn over_mixed_rows() {
    check(Layout::Mixed).await;
}

#[tokio::test]
async fn after_a_restart() {
    check(Layout::Restarted).await;
}

/// Writes MySQL's results into the files.
#[test]
#[ignore = "needs TIDELINE_MYSQL"]
fn record() {
    for (path, mut records) in files() {
        records.retain(|record| !matches!(record, Record::Injected(_)));
        let mut asked: Vec<_> = (records.iter_mut())
            .filter_map(|record| match record {
                Record::Statement { sql, .. } => Some((sql.replace('\n', " "), None)),
                Record::Query { conditions, sql, expected, .. } if is_recorded(conditions) => {
                    Some((sql.replace('\n', " "), Some(expected)))
                }
                _ => None,
            })
            .collect();
        let replies = oracle::ask(&Vec::from_iter(asked.iter().map(|(sql, _)| sql.clone())));
        for ((sql, expected), reply) in asked.iter_mut().zip(replies) {
            match (expected, reply) {
                (Some(QueryExpect::Results { results, sort_mode, types, .. }), Ok(mut rows)) => {
                    if *sort_mode == Some(SortMode::RowSort) {
                        rows.sort();
                    }
                    *types =
                        vec![DefaultColumnType::Text; rows.first().map_or(1, |row| row.split('\t').count())];
                    *results = rows;
                }
                (Some(QueryExpect::Error(_)), Err(_)) | (None, Ok(_)) => {}
                (Some(expected), Err(error)) => {
                    println!("{sql}: {error}");
                    **expected = QueryExpect::Error(ExpectedError::Empty);
                }
                (_, reply) => panic!("{sql}: MySQL gave {reply:?}"),
            }
        }
        let text: String = records.iter().map(|record| format!("{record}\n")).collect();
        std::fs::write(path, format!("{}\n", text.trim_end())).unwrap();
    }
}
