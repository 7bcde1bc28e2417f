//! The Arrow Flight SQL server.
//!
//! A statement is planned, gated and started by `GetFlightInfo`, so that its errors arrive there, a write
//! runs exactly once whether or not its result is fetched, and the first rows are being computed while the
//! client sends `DoGet`. The ticket only names the running result.

mod clients;
mod encode;
mod metadata;
mod service;
mod tickets;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_flight::flight_service_server::FlightServiceServer;
use futures::TryStreamExt;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use self::clients::Connection;
use self::service::Service;
use crate::{Engine, Writer};

/// The largest request, and so the longest statement.
const MAX_REQUEST_BYTES: usize = 16 << 20;
/// The most calls in progress on one connection.
const MAX_CALLS_PER_CONNECTION: u32 = 256;
/// How soon the operating system starts to probe a silent peer, whose session must end if it is gone.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// How often expired tickets and sessions are dropped.
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// How long calls in progress may go on after shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

/// A name that cannot be guessed, for a session, a prepared statement or a ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Token(u128);

impl Token {
    fn random() -> Self {
        Self(rand::random())
    }

    fn parse(text: &[u8]) -> Option<Self> {
        u128::from_str_radix(str::from_utf8(text).ok()?, 16).ok().map(Self)
    }
}

impl std::fmt::Display for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// Serves Flight SQL until `shutdown`. Without a `writer` the server is read-only.
pub async fn serve(
    listener: TcpListener,
    engine: Engine,
    writer: Option<Arc<dyn Writer>>,
    shutdown: CancellationToken,
) -> Result<(), tonic::transport::Error> {
    let service = Arc::new(Service::new(engine, writer));
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true)).with_keepalive(Some(KEEPALIVE));
    let flight = FlightServiceServer::from_arc(service.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
    let server = Server::builder()
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .serve_with_incoming_shutdown(flight, incoming.map_ok(Connection::new), shutdown.cancelled());
    let sweeper = async {
        while shutdown.run_until_cancelled(tokio::time::sleep(SWEEP_INTERVAL)).await.is_some() {
            service.sweep(Instant::now());
        }
        tokio::time::sleep(SHUTDOWN_GRACE).await;
    };
    tokio::select! {
        result = server => result,
        () = sweeper => Ok(()),
    }
}
