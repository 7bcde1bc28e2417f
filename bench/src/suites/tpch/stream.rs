//! `SELECT *` on its way to Python, beside a bare Flight server that sends the same batches from memory.
//!
//! `stream.py` does the timing, and checks what arrives against the generator's rows.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use arrow_flight::sql::{CommandStatementQuery, ProstMessageExt};
use prost::Message;

use crate::data;
use crate::peer;
use crate::replica::Replica;
use crate::report::{Report, Unit};
use crate::setup::{self, SOURCES, Setup};

/// The bare server holds a whole result, so a larger table is cut to its size at SF1.
const TABLES: [(&str, &str); 2] =
    [("orders", "o_orderkey <= 6000000"), ("lineitem", "l_orderkey <= 6000000")];

#[derive(serde::Deserialize)]
struct Outcome {
    rows: f64,
    /// For each client: from Tideline, and from the bare server.
    seconds: BTreeMap<String, [f64; 2]>,
}

pub async fn run(
    setup: &Setup,
    replica: &Replica,
    sf: f64,
    runs: NonZeroUsize,
    report: &mut Report,
) -> Result<()> {
    let mut lines = Vec::new();
    for (table, cut) in TABLES {
        let filter = if sf > 1.0 { format!(" WHERE {cut}") } else { String::new() };
        let expected =
            format!("FROM read_parquet({}){filter}", peer::literal(&data::generate(setup, sf, table)?));
        let sql = format!("SELECT * FROM {table}{filter}");
        let command =
            CommandStatementQuery { query: sql.clone(), transaction_id: None }.as_any().encode_to_vec();
        eprintln!("Streaming {table}");
        let args =
            [replica.server.flight_addr().await?, sql, hex::encode(command), expected, runs.to_string()];
        let output =
            setup::output(Command::new(&setup.python).arg(Path::new(SOURCES).join("stream.py")).args(args))?;
        let Outcome { rows, seconds } = serde_json::from_slice(&output)?;
        for (client, seconds) in seconds {
            lines.push((
                format!("{rows} of {table}, by {client}"),
                seconds.map(|each| Some(rows / each)).to_vec(),
            ));
        }
    }
    let title = format!("SELECT * to Python, medians of {runs} runs");
    report.table(&title, Unit::RowsPerSecond, &[Replica::NAME, "Bare Flight server"], lines);
    Ok(())
}
