//! The Flight calls: each finds its session, and hands its statement to the engine or the writer.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::flight_service_server::FlightService;
use arrow_flight::sql::{
    ActionClosePreparedStatementRequest, ActionCreatePreparedStatementRequest,
    ActionCreatePreparedStatementResult, Any, Command, DoPutUpdateResult, ProstMessageExt,
    TicketStatementQuery,
};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightEndpoint, FlightInfo,
    HandshakeRequest, HandshakeResponse, IpcMessage, PollInfo, PutResult, SchemaAsIpc, SchemaResult, Ticket,
};
use bytes::Bytes;
use datafusion::sql::sqlparser::ast;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use prost::Message;
use tonic::metadata::{KeyAndValueRef, MetadataMap};
use tonic::{Request, Response, Status, Streaming};

use super::clients::{Client, Clients};
use super::encode::{self, Messages};
use super::metadata;
use super::tickets::Tickets;
use crate::engine::Answer;
use crate::session::Scope;
use crate::sql::{Parsed, Setting, Statement, setting};
use crate::system::Arrival;
use crate::{Engine, Error, ErrorKind, Session, Write, Writer};

const CREATE_PREPARED: &str = "CreatePreparedStatement";
const CLOSE_PREPARED: &str = "ClosePreparedStatement";
/// The one column of a write's result. It is also a key of the schema's metadata, which no query can imitate.
const ROWS_AFFECTED: &str = "rows_affected";

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

pub(super) struct Service {
    engine: Engine,
    writer: Option<Arc<dyn Writer>>,
    clients: Clients,
    tickets: Tickets,
}

impl Service {
    pub(super) fn new(engine: Engine, writer: Option<Arc<dyn Writer>>) -> Self {
        let clients = Clients::new(engine.options().clone());
        Self { engine, writer, clients, tickets: Tickets::default() }
    }

    pub(super) fn sweep(&self, now: Instant) {
        self.tickets.sweep(now);
        self.clients.sweep(now);
    }

    fn call<T>(&self, request: &Request<T>) -> Result<Call, Status> {
        Ok(Call {
            engine: self.engine.clone(),
            writer: self.writer.clone(),
            client: self.clients.of(request)?,
            overrides: overrides(request.metadata())?,
            arrived_at: Instant::now(),
        })
    }
}

/// The headers that name a variable, with hyphens for its underscores if need be.
fn overrides(headers: &MetadataMap) -> Result<Arc<[Setting]>, Error> {
    let setting = |header| match header {
        KeyAndValueRef::Ascii(name, value) => {
            Setting::new(&name.as_str().replace('-', "_"), Some(&String::from_utf8_lossy(value.as_bytes())))
        }
        KeyAndValueRef::Binary(..) => Ok(None),
    };
    headers.iter().filter_map(|header| setting(header).transpose()).collect()
}

/// One call, whose methods run on the engine's threads.
#[derive(Clone)]
struct Call {
    engine: Engine,
    writer: Option<Arc<dyn Writer>>,
    client: Arc<Client>,
    /// What its headers set, for this call alone.
    overrides: Arc<[Setting]>,
    arrived_at: Instant,
}

impl Call {
    async fn scope(&self) -> Result<Scope, Error> {
        let mut scope = self.client.session.lock().await.scope();
        self.overrides.iter().try_for_each(|setting| setting.apply(&mut scope.settings))?;
        Ok(scope)
    }

    /// The query path, which takes any statement.
    async fn query(self, command: Command) -> Result<(SchemaRef, Messages), Error> {
        let arrival = Arrival::taken_up(self.arrived_at);
        let answer = match command {
            Command::CommandStatementQuery(query) => {
                self.answer(&Parsed::new(&query.query)?, arrival).await?
            }
            Command::CommandPreparedStatementQuery(query) => {
                self.answer(&*self.client.prepared(&query.prepared_statement_handle)?, arrival).await?
            }
            other => metadata::answer(&self.engine, other).await?.into(),
        };
        Ok(encode::start(&self.engine, answer))
    }

    async fn answer(&self, parsed: &Parsed, arrival: Arrival) -> Result<Answer, Error> {
        match &parsed.statement {
            Statement::Query(query) => {
                let scope = self.scope().await?;
                let run = self.engine.queries().begin(&parsed.text, &scope.database, arrival);
                let answer = self.engine.query(query, parsed.as_of.as_ref(), &scope, &run).await;
                run.follow(answer)
            }
            Statement::Show(show) => {
                let scope = self.scope().await?;
                Ok(self.engine.show(show, &scope).await?.into())
            }
            Statement::Admin(admin) => admin.run(&self.engine, &self.scope().await?).await,
            Statement::Change(_) | Statement::Hold | Statement::Write(_) => {
                let rows = self.execute(parsed).await?;
                let count: ArrayRef = Arc::new(Int64Array::from(vec![rows]));
                let mut batch = RecordBatch::try_from_iter([(ROWS_AFFECTED, count)])?;
                batch.schema_metadata_mut().insert(ROWS_AFFECTED.into(), rows.to_string());
                Ok(batch.into())
            }
        }
    }

    /// The update path.
    async fn update(self, command: Command) -> Result<i64, Error> {
        match command {
            Command::CommandStatementUpdate(update) => self.execute(&Parsed::new(&update.query)?).await,
            Command::CommandPreparedStatementUpdate(update) => {
                self.execute(&*self.client.prepared(&update.prepared_statement_handle)?).await
            }
            Command::CommandPreparedStatementQuery(_) => {
                Err(Error::unsupported("parameters are not supported"))
            }
            other => Err(unsupported(&other)),
        }
    }

    async fn execute(&self, parsed: &Parsed) -> Result<i64, Error> {
        match &parsed.statement {
            Statement::Query(_) | Statement::Show(_) | Statement::Admin(_) => {
                Err(Error::invalid("this statement returns rows: send it as a query, not as an update"))
            }
            Statement::Change(change) => {
                self.engine.change(change, &mut *self.client.session.lock().await).await.map(|()| 0)
            }
            Statement::Hold => {
                let scope = self.scope().await?;
                self.engine
                    .hold(parsed.as_of.as_ref(), &scope, &mut *self.client.session.lock().await)
                    .await?;
                Ok(0)
            }
            Statement::Write(write) => {
                if ends_read_only_transaction(write, &mut *self.client.session.lock().await)? {
                    return Ok(0);
                }
                let Some(writer) = self.writer.clone() else {
                    let is_view =
                        self.engine.change_view(write, &mut *self.client.session.lock().await).await?;
                    return if is_view { Ok(0) } else { Err(read_only(write)) };
                };
                let scope = self.client.session.lock().await.scope();
                let (write, client) =
                    (self.engine.complete_view(write.clone(), &scope).await?, self.client.clone());
                // A task of its own, so that a client that hangs up cannot stop a commit halfway.
                let task =
                    tokio::spawn(async move { writer.write(write, &mut *client.session.lock().await).await });
                i64::try_from(task.await??).map_err(Error::internal)
            }
        }
    }

    async fn prepare(self, sql: String) -> Result<ActionCreatePreparedStatementResult, Error> {
        let parsed = Parsed::new(&sql)?;
        let scope = self.scope().await?;
        // An empty schema tells JDBC to take the update path.
        let dataset_schema = match &parsed.statement {
            Statement::Query(query) => {
                ipc_schema(&*self.engine.describe(query, parsed.as_of.as_ref(), &scope).await?)?
            }
            Statement::Show(show) => ipc_schema(&self.engine.show(show, &scope).await?.schema())?,
            Statement::Admin(admin) => ipc_schema(&admin.schema())?,
            Statement::Change(_) | Statement::Hold | Statement::Write(_) => Bytes::new(),
        };
        Ok(ActionCreatePreparedStatementResult {
            prepared_statement_handle: self.client.keep(Arc::new(parsed))?.to_string().into(),
            dataset_schema,
            parameter_schema: Bytes::new(),
        })
    }
}

/// Whether `write` is the `COMMIT` or `ROLLBACK` of a read-only transaction, which refuses anything but a `SET`.
fn ends_read_only_transaction(write: &Write, session: &mut Session) -> Result<bool, Error> {
    use ast::Statement::{Commit, Rollback, Set};
    match write {
        _ if session.held.is_none() => Ok(false),
        Write::Parsed(statement) => match **statement {
            Commit { chain: false, .. } | Rollback { chain: false, savepoint: None } => Ok(session.release()),
            Set(_) => Ok(false),
            _ => Err(Error::new(ErrorKind::Refused, "a read-only transaction is open: COMMIT first")),
        },
        Write::Unparsed { error, .. } => Err(error.clone()),
    }
}

fn read_only(write: &Write) -> Error {
    use ast::Statement::{Commit, Rollback, Set, StartTransaction};
    let statement = match write {
        Write::Unparsed { error, .. } => return error.clone(),
        Write::Parsed(statement) => &**statement,
    };
    let message = match statement {
        Set(_) => return setting::unknown(),
        StartTransaction { .. } => "this replica is read-only: use START TRANSACTION READ ONLY",
        // A client that reconnected has lost its snapshot, and must not think that it kept it.
        Commit { .. } | Rollback { .. } => "no transaction is open",
        _ => "this replica is read-only and runs only queries; send writes to TiDB",
    };
    Error::new(ErrorKind::Refused, message)
}

pub(super) fn unsupported(command: &Command) -> Error {
    let name = command.type_url().rsplit('.').next().unwrap_or_default();
    Error::unsupported(format!("{name} is not supported"))
}

fn not_offered<T>(call: &str) -> Reply<T> {
    Err(Error::unsupported(format!("{call} is not supported")).into())
}

fn malformed(error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("not a Flight SQL request: {error}"))
}

fn command(bytes: &Bytes) -> Result<Command, Error> {
    Command::try_from(Any::decode(bytes.clone()).map_err(malformed)?).map_err(malformed)
}

fn unpack<T: ProstMessageExt>(bytes: &Bytes) -> Result<T, Error> {
    let any = Any::decode(bytes.clone()).map_err(malformed)?;
    any.unpack().map_err(malformed)?.ok_or_else(|| malformed(format!("expected {}", T::type_url())))
}

fn ipc_schema(schema: &Schema) -> Result<Bytes, Error> {
    let IpcMessage(bytes) =
        SchemaAsIpc::new(&encode::plain_schema(schema), &IpcWriteOptions::default()).try_into()?;
    Ok(bytes)
}

#[tonic::async_trait]
impl FlightService for Service {
    type HandshakeStream = Stream<HandshakeResponse>;
    type ListFlightsStream = Stream<FlightInfo>;
    type DoGetStream = Messages;
    type DoPutStream = Stream<PutResult>;
    type DoExchangeStream = Messages;
    type DoActionStream = Stream<arrow_flight::Result>;
    type ListActionsStream = Stream<ActionType>;

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        let call = self.call(&request)?;
        let (schema, messages) =
            self.engine.spawn(call.clone().query(command(&request.get_ref().cmd)?)).await?;
        let ticket =
            TicketStatementQuery { statement_handle: self.tickets.issue(messages).to_string().into() };
        let endpoint = FlightEndpoint::new().with_ticket(Ticket::new(ticket.as_any().encode_to_vec()));
        // The C++ client refuses a reply without the descriptor.
        let info = FlightInfo { schema: ipc_schema(&schema)?, ..FlightInfo::new() };
        Ok(call.client.reply(info.with_descriptor(request.into_inner()).with_endpoint(endpoint)))
    }

    async fn do_get(&self, request: Request<Ticket>) -> Reply<Messages> {
        let ticket: TicketStatementQuery = unpack(&request.get_ref().ticket)?;
        Ok(Response::new(self.tickets.claim(&ticket.statement_handle)?))
    }

    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> Reply<Self::DoPutStream> {
        let call = self.call(&request)?;
        let first = request.into_inner().message().await?;
        let descriptor =
            first.and_then(|data| data.flight_descriptor).ok_or_else(|| malformed("no command"))?;
        let record_count = self.engine.spawn(call.clone().update(command(&descriptor.cmd)?)).await?;
        let result = PutResult { app_metadata: DoPutUpdateResult { record_count }.encode_to_vec().into() };
        Ok(call.client.reply(stream::iter([Ok(result)]).boxed()))
    }

    async fn do_action(&self, request: Request<Action>) -> Reply<Self::DoActionStream> {
        let call = self.call(&request)?;
        let action = request.into_inner();
        let result = match action.r#type.as_str() {
            CREATE_PREPARED => {
                let create: ActionCreatePreparedStatementRequest = unpack(&action.body)?;
                let prepared = self.engine.spawn(call.clone().prepare(create.query)).await?;
                Some(Ok(arrow_flight::Result::new(prepared.as_any().encode_to_vec())))
            }
            CLOSE_PREPARED => {
                let close: ActionClosePreparedStatementRequest = unpack(&action.body)?;
                call.client.close(&close.prepared_statement_handle);
                None
            }
            other => return not_offered(other),
        };
        Ok(call.client.reply(stream::iter(result).boxed()))
    }

    async fn list_actions(&self, _: Request<Empty>) -> Reply<Self::ListActionsStream> {
        let action = |name: &str| Ok(ActionType { r#type: name.into(), description: String::new() });
        Ok(Response::new(stream::iter([CREATE_PREPARED, CLOSE_PREPARED].map(action)).boxed()))
    }

    async fn handshake(&self, _: Request<Streaming<HandshakeRequest>>) -> Reply<Self::HandshakeStream> {
        Err(Error::unsupported("this server has no users: connect without a name and password").into())
    }

    async fn get_schema(&self, _: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        Err(Error::unsupported("GetSchema is not supported: prepare the statement to learn its schema")
            .into())
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Reply<Self::ListFlightsStream> {
        not_offered("ListFlights")
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Reply<PollInfo> {
        not_offered("PollFlightInfo")
    }

    async fn do_exchange(&self, _: Request<Streaming<FlightData>>) -> Reply<Messages> {
        not_offered("DoExchange")
    }
}
