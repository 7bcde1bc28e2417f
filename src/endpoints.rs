//! Where users reach a server. Listeners are bound first, so that a taken port fails before anything joins
//! the cluster.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::http::uri::Authority;
use tideline_learner::Replica;
use tideline_query::{Engine, Options, Writer, flight};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::http::{self, Hosts, Subject};

#[derive(clap::Args)]
pub struct Addresses {
    /// Where to serve Arrow Flight SQL. There is no authentication: whoever reaches it can read the tables
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50051")]
    flight_addr: String,
    /// Where to serve the dashboard and metrics. There is no authentication: they show table names and SQL
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8600")]
    http_addr: String,
    /// Further host names that HTTP answers to, separated by commas. IP addresses and localhost always work
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    http_host: Vec<Authority>,
}

pub struct Listeners {
    pub flight: TcpListener,
    pub http: http::Listener,
}

impl Addresses {
    pub async fn listen(&self) -> Result<Listeners> {
        let flight = listen("--flight-addr", &self.flight_addr).await?;
        let port = listen("--http-addr", &self.http_addr).await?;
        let http = http::Listener { port, hosts: Hosts::new(&self.http_addr, &self.http_host) };
        Ok(Listeners { flight, http })
    }
}

impl Listeners {
    pub fn print(&self) -> Result<()> {
        println!("Flight SQL: {}", self.flight.local_addr()?);
        println!("HTTP:       http://{}", self.http.port.local_addr()?);
        Ok(())
    }
}

pub async fn listen(flag: &str, address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} ({flag})"))
}

/// Answers Flight SQL until the replica or the server fails.
pub async fn answer(
    listener: TcpListener,
    replica: Replica,
    options: Options,
    writer: Option<Arc<dyn Writer>>,
    subject: &Subject,
) -> Result<()> {
    let engine = Engine::new(replica.clone(), options)?;
    subject.attach(&engine);
    tokio::select! {
        ended = flight::serve(listener, engine, writer, CancellationToken::new()) => ended.context("the Flight SQL server failed"),
        ended = replica.stopped() => Ok(ended?),
    }
}
