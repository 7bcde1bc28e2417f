//! A Flight SQL client for one session.
//!
//! The server ties a session (its settings and its open transaction) to the connection. So this client never
//! reconnects: the rest of a transaction must fail rather than run outside it.
//!
//! The benchmarks and the system tests compile this file too, so it uses nothing else of the binary.

use std::error::Error as _;
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result, anyhow};
use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, SchemaRef};
use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::sql::client::FlightSqlServiceClient;
use futures::TryStreamExt;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tonic::transport::{Channel, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A batch holds at least one row, and a row can be larger than gRPC's default of 4 MiB.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// The schema metadata that marks a result as the row count of a write.
const ROWS_AFFECTED: &str = "rows_affected";

/// A statement that the server refused or could not finish. The session goes on.
#[derive(Debug)]
pub struct StatementError(pub tonic::Status);

impl fmt::Display for StatementError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.message() {
            "" => f.write_str(self.0.code().description()),
            message => f.write_str(message),
        }
    }
}

impl std::error::Error for StatementError {}

/// One connection, and so one session.
pub struct Client(FlightSqlServiceClient<Channel>);

/// What a statement gave.
pub enum Outcome {
    /// It was a write or a setting, and changed this many rows.
    Affected(i64),
    /// It was a query.
    Rows(Box<Batches>),
}

/// A query's result, as it arrives. Dropping it cancels the query.
pub struct Batches {
    /// The result's columns, known even if it has no rows.
    pub schema: SchemaRef,
    stream: FlightRecordBatchStream,
}

impl Client {
    /// Opens a session at `HOST:PORT`.
    pub async fn connect(addr: &str) -> Result<Self> {
        let dial = async {
            let socket = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(addr)).await??;
            socket.set_nodelay(true)?;
            let mut socket = Some(TokioIo::new(socket));
            let once = tower::service_fn(move |_| {
                std::future::ready(socket.take().ok_or_else(|| io::Error::other("the server closed it")))
            });
            anyhow::Ok(Endpoint::from_shared(format!("http://{addr}"))?.connect_with_connector(once).await?)
        };
        let channel = dial.await.with_context(|| format!("cannot connect to Flight SQL at {addr}"))?;
        let flight = FlightServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self(FlightSqlServiceClient::new_from_inner(flight)))
    }

    /// Runs one statement of any kind. Any error but a [`StatementError`] means that the session is over.
    pub async fn run(&mut self, sql: &str) -> Result<Outcome> {
        let mut info = self.0.execute(sql.to_owned(), None).await.map_err(explain)?;
        let ticket = match info.endpoint.as_mut_slice() {
            [endpoint] => endpoint.ticket.take().context("the server sent no ticket")?,
            endpoints => anyhow::bail!("the server named {} endpoints instead of one", endpoints.len()),
        };
        let schema = SchemaRef::new(info.try_decode_schema()?);
        let mut batches = Batches { schema, stream: self.0.do_get(ticket).await.map_err(explain)? };
        if !batches.schema.metadata.contains_key(ROWS_AFFECTED) {
            return Ok(Outcome::Rows(Box::new(batches)));
        }
        let mut affected = 0;
        while let Some(batch) = batches.next().await? {
            let counts = batch.columns().first().and_then(|column| column.as_primitive_opt::<Int64Type>());
            affected += counts.context("the server sent no row count")?.iter().flatten().sum::<i64>();
        }
        Ok(Outcome::Affected(affected))
    }
}

impl Batches {
    /// The next batch, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        self.stream.try_next().await.map_err(explain)
    }
}

/// A status with a source was made on this side, from a failure of the transport.
fn explain(error: FlightError) -> anyhow::Error {
    match error {
        FlightError::Tonic(status) if status.source().is_none() => StatementError(*status).into(),
        FlightError::Tonic(status) => {
            anyhow!("lost the Flight SQL connection, and the session with it: {}", status.message())
        }
        other => other.into(),
    }
}
