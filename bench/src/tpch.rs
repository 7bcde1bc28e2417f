//! The 22 TPC-H queries with the specification's validation parameters, and their official answers at SF1.
//!
//! `tpchgen` ships the queries as templates, where `:1` is the first parameter.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use tpchgen::q_and_a::{answers_sf1, queries};

use crate::answer::{Answer, cells_agree};

/// The numbers of the queries.
pub const QUERIES: RangeInclusive<i32> = 1..=22;

/// Each query's parameters. Q11's last depends on the scale factor.
const PARAMETERS: [&[&str]; 22] = [
    &["90"],
    &["15", "BRASS", "EUROPE"],
    &["BUILDING", "1995-03-15"],
    &["1993-07-01"],
    &["ASIA", "1994-01-01"],
    &["1994-01-01", "0.06", "24"],
    &["FRANCE", "GERMANY"],
    &["BRAZIL", "AMERICA", "ECONOMY ANODIZED STEEL"],
    &["green"],
    &["1993-10-01"],
    &["GERMANY"],
    &["MAIL", "SHIP", "1994-01-01"],
    &["special", "requests"],
    &["1995-09-01"],
    &["1996-01-01"],
    &["Brand#45", "MEDIUM POLISHED", "49", "14", "23", "45", "19", "3", "36", "9"],
    &["Brand#23", "MED BOX"],
    &["300"],
    &["Brand#12", "Brand#23", "Brand#34", "1", "10", "20"],
    &["forest", "1994-01-01", "CANADA"],
    &["SAUDI ARABIA"],
    &["13", "31", "23", "29", "30", "18", "17"],
];

/// One statement that runs query `number`, which is among [`QUERIES`].
pub fn query(number: i32, scale_factor: f64) -> String {
    let mut sql = queries::query(number).expect("TPC-H has 22 queries").trim_end_matches(';').to_owned();
    for (index, value) in PARAMETERS[number as usize - 1].iter().enumerate().rev() {
        sql = sql.replace(&format!(":{}", index + 1), value);
    }
    match number {
        // Neither MySQL nor DuckDB takes a precision on an interval.
        1 => sql.replace("day (3)", "day"),
        2 | 18 | 21 => sql + " limit 100",
        3 => sql + " limit 10",
        10 => sql + " limit 20",
        11 => sql.replace(":2", &format!("{:.10}", 0.0001 / scale_factor)),
        // The specification's variant A: a common table expression in place of the view.
        15 => {
            let sql = sql.replace("revenue:s", "revenue").replace("create view", "with");
            let parts: Vec<_> = sql.split(';').collect();
            format!("{}) {}", parts[0].replacen(" as\n", " as (\n", 1), parts[1])
        }
        _ => sql,
    }
}

/// Fails unless `answer` is the official answer to query `number` at SF1.
pub fn check_official(number: i32, answer: &Answer) -> Result<()> {
    let text = answers_sf1::answer(number).context("TPC-H has 22 queries")?;
    let rows =
        text.trim().lines().skip(1).map(|line| line.split('|').map(|cell| cell.trim().to_owned()).collect());
    answer.check_with(&Answer(rows.collect()), |column, cell, official| match (number, column) {
        // The copy in `tpchgen` has lost the last two digits of each part key: 129760 is there as 1297.
        (11, 0) => cell.parse::<u64>().is_ok_and(|key| key / 100 == official.parse().unwrap_or(0)),
        // The official figure is 348406.02. The exact one, which DuckDB gives too, is 348406.054.
        (17, 0) => cell.parse::<f64>().is_ok_and(|sum| (sum - official.parse().unwrap_or(0.0)).abs() < 0.04),
        _ => cells_agree(cell.trim(), official),
    })
}
