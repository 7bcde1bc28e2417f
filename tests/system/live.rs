//! A real, unmodified TiKV as the row store. Runs when `$TIKV_SERVER` names a `tikv-server` executable.

use std::ffi::OsStr;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tideline_bench::process::Process;
use tideline_bench::server::{ANY_PORT, Server};

use crate::bank::Bank;
use crate::fixture::{PATIENCE, TIDELINE, replica};

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/tikv.toml");

fn start_tikv(executable: &OsStr, pd: &str, dir: &Path) -> Result<Process> {
    // TiKV announces its address to PD as it was given, so it cannot be left to choose a port.
    let addr = TcpListener::bind(ANY_PORT)?.local_addr()?.to_string();
    let mut command = Command::new(executable);
    command.args(["--config", CONFIG, "--pd", pd, "--addr", &addr, "--data-dir"]).arg(dir);
    Process::spawn("tikv", &mut command, |line| eprintln!("[tikv] {line}"))
}

#[tokio::test]
async fn rows_written_to_a_real_tikv_appear_in_queries() -> Result<()> {
    let Some(executable) = std::env::var_os("TIKV_SERVER").filter(|name| !name.is_empty()) else {
        // Unlike `eprintln!`, this gets past the test harness's capture.
        writeln!(std::io::stderr(), "skipped the live test: set TIKV_SERVER to a tikv-server executable")?;
        return Ok(());
    };
    let (tikv_dir, replica_dir) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let mut cluster = Server::playground(Path::new(TIDELINE), &["--empty", "--stores", "0"])?;
    let mut tikv = start_tikv(&executable, &cluster.pd_addr().await?, tikv_dir.path())?;
    let ready = cluster.ready(PATIENCE).await;
    tikv.check_running().and(ready)?;

    let bank = Bank::create(&cluster).await?;
    let mut auditors = vec![cluster.session().await?];
    let work = async {
        bank.split([200, 100], &mut auditors).await?;
        // This one joins late: its rows, old versions and open locks come in TiKV's snapshots.
        let late = replica(&cluster, replica_dir.path()).await?;
        auditors.push(late.session().await?);
        bank.split([300, 50, 250], &mut auditors).await?;
        Ok(late)
    };
    let late = bank.during(work).await?;
    for auditor in &mut auditors {
        bank.close(auditor, 6).await?;
    }
    tikv.check_running()?;
    late.stop().await?;
    cluster.stop().await
}
