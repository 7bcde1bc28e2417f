//! `tideline resync` and `tideline copy`: have a server copy a table again, and say how fast it may copy.

use anyhow::{Context, Result};
use arrow::array::{AsArray, RecordBatch};
use bytesize::ByteSize;

use crate::admin::{self, TableName};
use crate::sql::Server;

#[derive(clap::Args)]
pub struct ResyncArgs {
    /// DATABASE.TABLE
    table: TableName,
    #[command(flatten)]
    server: Server,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    change: Change,
    #[command(flatten)]
    server: Server,
}

#[derive(clap::Subcommand)]
enum Change {
    /// Ask for no more regions. Those that are here stay up to date
    Pause,
    /// Go on after a pause
    Resume,
    /// Copy one region at a time, at this average rate
    Limit {
        /// Bytes a second, such as 20MiB
        #[arg(value_parser = admin::parse_rate)]
        rate: ByteSize,
    },
    /// Copy as fast as TiKV sends
    Unlimit,
}

pub async fn resync(args: ResyncArgs) -> Result<()> {
    let answer = ask(&args.server, &format!("ADMIN RESYNC TABLE {}", args.table.quoted())).await?;
    let regions = admin::last_count(&answer, "regions")?.unwrap_or_default();
    println!(
        "{} is being copied again (regions: {regions}), and cannot be read until that ends.",
        args.table
    );
    Ok(())
}

pub async fn run(args: Args) -> Result<()> {
    let sql = match args.change {
        Change::Pause => "ADMIN PAUSE COPY".into(),
        Change::Resume => "ADMIN RESUME COPY".into(),
        Change::Limit { rate } => format!("ADMIN LIMIT COPY RATE {}", rate.0),
        Change::Unlimit => "ADMIN LIMIT COPY NONE".into(),
    };
    let answer = ask(&args.server, &sql).await?;
    let paused = answer.column_by_name("paused").and_then(|column| column.as_boolean_opt());
    let state = if paused.context("the server sent no state")?.true_count() > 0 { "paused" } else { "on" };
    match admin::last_count(&answer, "bytes_per_second")? {
        Some(rate) => println!("The copy is {state}, and limited to {}/s.", ByteSize(rate)),
        None => println!("The copy is {state}, and has no limit."),
    }
    Ok(())
}

async fn ask(server: &Server, sql: &str) -> Result<RecordBatch> {
    let mut client = server.connect().await?;
    admin::rows(&mut client, sql).await?.next().await?.context("the server sent no answer")
}
