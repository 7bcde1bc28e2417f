//! `tideline status`: prints what a running server says of itself.
//!
//! It asks over HTTP, which answers while the replica starts, and while queries have every thread.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// The server's HTTP address
    #[arg(long, value_name = "HOST:PORT", env = "TIDELINE_HTTP_ADDR", default_value = "127.0.0.1:8600")]
    http_addr: String,
}

pub async fn run(Args { http_addr }: Args) -> Result<()> {
    // Servers print their address as a URL.
    let address = http_addr.trim_start_matches("http://").trim_end_matches('/');
    let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build()?;
    let response = client.get(format!("http://{address}/status")).send().await.with_context(|| {
        format!(
            "no answer from {address}; start `tideline playground` or `tideline serve`, or pass --http-addr"
        )
    })?;
    let (code, text) = (response.status(), response.text().await?);
    ensure!(code.is_success(), "{address} answered {code}: {}", text.trim());
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}
