//! The `tpch` suite: the time from nothing to queryable, and the 22 queries beside DuckDB.
//!
//! Answers are checked against DuckDB's at any scale, and against the official ones at SF1.

use anyhow::Result;
use tideline_bench::tpch::{self, QUERIES};

use crate::data;
use crate::engine::Tideline;
use crate::peer::{Kind, Peer};
use crate::report::{Measured, Report};
use crate::setup::Setup;

pub async fn run(setup: &Setup) -> Result<Report> {
    let mut report = Report::new("tpch", setup);
    let names: Vec<_> = QUERIES.map(|number| format!("Q{number}")).collect();
    let queries: Vec<_> = QUERIES.map(|number| tpch::query(number, setup.scale_factor)).collect();

    let mut tideline = Tideline::load(setup).await?;
    report.load_seconds = tideline.load_seconds;
    let mut engines = vec![Measured::of(Tideline::NAME, &mut tideline, &queries, setup).await?];
    let regions = tideline.session.integer("SELECT sum(regions) FROM tideline.tables").await?;
    tideline.server.stop().await?;

    let files = data::TABLES.iter().map(|table| data::generate(setup, table)).collect::<Result<Vec<_>>>()?;
    for kind in [Kind::DuckDbFile, Kind::DuckDbMemory] {
        let mut peer = Peer::start(setup, kind)?;
        for (table, file) in data::TABLES.iter().zip(&files) {
            peer.import(table, file).await?;
        }
        report.versions.insert(kind.name(), peer.version().await?);
        engines.push(Measured::of(kind.name(), &mut peer, &queries, setup).await?);
        peer.stop().await?;
    }

    let official = setup.scale_factor == 1.0;
    if official {
        for (number, timed) in QUERIES.zip(&engines[0].queries) {
            if let Err(error) = tpch::check_official(number, &timed.answer) {
                report.differences.push(format!("Q{number}, against the official answer: {error}"));
            }
        }
    }
    let title = if official { "TPC-H, checked against the official answers" } else { "TPC-H" };
    report.add(title, regions, &names, &engines);
    Ok(report)
}
