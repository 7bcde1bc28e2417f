//! `tideline verify`: has a server compare its tables with the row store, and prints where they differ.
//!
//! Each table is compared at a timestamp of its own. One that cannot be compared fails the run, after the
//! others have had their turn.

use anyhow::{Context, Result, ensure};
use arrow::array::{AsArray, RecordBatch};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::admin::{self, TableName};
use crate::sql::{Client, Server, StatementError};

#[derive(clap::Args)]
pub struct Args {
    /// DATABASE.TABLE [default: every replicated table]
    table: Option<TableName>,
    /// The most to read from the row store in a second [default: 8MiB]
    #[arg(long, value_name = "SIZE", value_parser = admin::parse_rate)]
    rate: Option<ByteSize>,
    #[command(flatten)]
    server: Server,
}

pub async fn run(args: Args) -> Result<()> {
    let mut client = args.server.connect().await?;
    let tables = match args.table {
        Some(table) => vec![table],
        None => replicated(&mut client).await?,
    };
    ensure!(!tables.is_empty(), "the server replicates no table");
    let (mut differing, mut unchecked) = (0, 0);
    for table in &tables {
        match verify(&mut client, table, args.rate).await {
            Ok(is_equal) => differing += usize::from(!is_equal),
            Err(error) if error.is::<StatementError>() => {
                println!("{table}: not compared: {error}");
                unchecked += 1;
            }
            Err(error) => return Err(error),
        }
    }
    ensure!(differing == 0, "tables that differ: {differing}. `tideline resync TABLE` copies one again");
    ensure!(unchecked == 0, "tables that could not be compared: {unchecked}");
    Ok(())
}

async fn replicated(client: &mut Client) -> Result<Vec<TableName>> {
    // A listing brings the server's catalog up to date.
    admin::rows(client, "SHOW DATABASES").await?;
    let sql = "SELECT DISTINCT table_schema, table_name FROM tideline.tables ORDER BY 1, 2";
    let (mut batches, mut tables) = (admin::rows(client, sql).await?, Vec::new());
    while let Some(batch) = batches.next().await? {
        tables.extend(texts(&batch, ["table_schema", "table_name"])?.map(|parts| TableName(parts.into())));
    }
    Ok(tables)
}

/// Says whether the table is the same on both sides.
async fn verify(client: &mut Client, table: &TableName, rate: Option<ByteSize>) -> Result<bool> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos} rows, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    bar.set_message(table.to_string());
    let rate = rate.map(|rate| format!(" RATE {}", rate.0)).unwrap_or_default();
    let mut batches = admin::rows(client, &format!("ADMIN CHECK TABLE {}{rate}", table.quoted())).await?;
    let (mut differing, mut listed) = (0, 0);
    while let Some(batch) = batches.next().await? {
        for [key, difference] in texts(&batch, ["row_key", "difference"])? {
            bar.suspend(|| println!("{table}: row {key}: {difference}"));
            listed += 1;
        }
        let count = |name| admin::last_count(&batch, name).map(Option::unwrap_or_default);
        let checked = count("checked_rows")?;
        bar.set_length(count("expected_rows")?.max(checked));
        bar.set_position(checked);
        differing = count("differing_rows")?;
    }
    let (checked, read_ts) =
        (bar.position(), batches.schema.metadata.get("read_ts").context("no timestamp")?);
    drop(bar);
    let verdict = match differing {
        0 => "equal".into(),
        _ if differing == listed => format!("differences: {differing}"),
        _ => format!("differences: {differing}, of which {listed} are listed"),
    };
    println!("{table}: {verdict} (rows: {checked}, timestamp: {read_ts})");
    Ok(differing == 0)
}

/// The rows in which two columns of text are not NULL.
fn texts(batch: &RecordBatch, names: [&str; 2]) -> Result<impl Iterator<Item = [String; 2]>> {
    let [left, right] = names.map(|name| batch.column_by_name(name)?.as_string_opt::<i32>());
    let (left, right) = left.zip(right).with_context(|| format!("the server sent no {names:?}"))?;
    Ok(left.iter().zip(right).filter_map(|(left, right)| Some([left?.into(), right?.into()])))
}
