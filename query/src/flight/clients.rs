//! Finds the session of a call.
//!
//! Most Flight clients keep no cookies, so a session belongs first to its connection, and lasts as long.
//! Replies also name it in a cookie. Once a client has sent that cookie back, the session outlives the
//! connection for a while, and a call that names a session that has ended fails rather than start afresh.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tonic::metadata::MetadataMap;
use tonic::transport::server::Connected;
use tonic::{Request, Response, Status};

use super::Token;
use crate::sql::Parsed;
use crate::{Error, ErrorKind, Options, Session};

/// The most sessions. At the limit the one longest without a connection ends, or else new ones are refused.
const MAX_SESSIONS: usize = 4096;
/// How long a session kept by cookie lasts without a connection or a call.
const SESSION_IDLE: Duration = Duration::from_secs(30 * 60);
/// The most open prepared statements in a session.
const MAX_PREPARED: usize = 1024;
const COOKIE: &str = "arrow_flight_session_id";

/// A session and its prepared statements.
pub(super) struct Client {
    token: Token,
    pub(super) session: tokio::sync::Mutex<Session>,
    prepared: Mutex<HashMap<Token, Arc<Parsed>>>,
}

impl Client {
    pub(super) fn keep(&self, statement: Arc<Parsed>) -> Result<Token, Error> {
        let mut prepared = self.prepared.lock();
        if prepared.len() >= MAX_PREPARED {
            let message = format!("this session has {MAX_PREPARED} prepared statements; close some");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let token = Token::random();
        prepared.insert(token, statement);
        Ok(token)
    }

    pub(super) fn prepared(&self, handle: &[u8]) -> Result<Arc<Parsed>, Error> {
        Token::parse(handle).and_then(|token| self.prepared.lock().get(&token).cloned()).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "the prepared statement was closed, or its session has ended")
        })
    }

    pub(super) fn close(&self, handle: &[u8]) {
        if let Some(token) = Token::parse(handle) {
            self.prepared.lock().remove(&token);
        }
    }

    /// A reply that names this session.
    pub(super) fn reply<T>(&self, message: T) -> Response<T> {
        let mut response = Response::new(message);
        set_cookie(response.metadata_mut(), &self.token.to_string());
        response
    }
}

fn set_cookie(metadata: &mut MetadataMap, value: &str) {
    let cookie = format!("{COOKIE}={value}").parse().expect("the cookie is ASCII");
    metadata.insert("set-cookie", cookie);
}

struct Entry {
    client: Arc<Client>,
    /// When its cookie last came back, if ever.
    named_at: Option<Instant>,
}

impl Entry {
    /// Whether no connection and no call holds the session.
    fn is_detached(&self) -> bool {
        Arc::strong_count(&self.client) == 1
    }
}

/// All sessions.
pub(super) struct Clients {
    options: Options,
    entries: Mutex<HashMap<Token, Entry>>,
}

impl Clients {
    pub(super) fn new(options: Options) -> Self {
        Self { options, entries: Mutex::default() }
    }

    /// The session that the request's cookie names, or else its connection's.
    pub(super) fn of<T>(&self, request: &Request<T>) -> Result<Arc<Client>, Status> {
        let cookies = request.metadata().get_all("cookie");
        let mut cookies =
            cookies.iter().filter_map(|line| line.to_str().ok()).flat_map(|line| line.split(';'));
        let named = cookies.find_map(|cookie| cookie.trim().strip_prefix(COOKIE)?.strip_prefix('='));
        if let Some(token) = named.filter(|token| !token.is_empty()) {
            return self.named(token);
        }
        let slot = request.extensions().get::<Slot>().ok_or_else(|| Error::internal("no connection"))?;
        match &mut *slot.0.lock() {
            Some(client) => Ok(client.clone()),
            empty => Ok(empty.insert(self.open()?).clone()),
        }
    }

    fn named(&self, token: &str) -> Result<Arc<Client>, Status> {
        let mut entries = self.entries.lock();
        let Some(entry) = Token::parse(token.as_bytes()).and_then(|token| entries.get_mut(&token)) else {
            let message = "the session has ended, and its settings and transaction with it; connect again";
            let mut status = Status::from(Error::new(ErrorKind::Refused, message));
            set_cookie(status.metadata_mut(), "; Max-Age=0");
            return Err(status);
        };
        entry.named_at = Some(Instant::now());
        Ok(entry.client.clone())
    }

    fn open(&self) -> Result<Arc<Client>, Error> {
        let mut entries = self.entries.lock();
        if entries.len() >= MAX_SESSIONS {
            let detached = entries.values().filter(|entry| entry.is_detached());
            let Some(oldest) = detached.min_by_key(|entry| entry.named_at).map(|entry| entry.client.token)
            else {
                let message = format!("the server has {MAX_SESSIONS} sessions; close some connections");
                return Err(Error::new(ErrorKind::Exhausted, message));
            };
            entries.remove(&oldest);
        }
        let mut session = Session::new(&self.options.default_database);
        session.settings.read_engine = self.options.read_engine;
        let session = session.into();
        let client = Arc::new(Client { token: Token::random(), session, prepared: Mutex::default() });
        entries.insert(client.token, Entry { client: client.clone(), named_at: None });
        Ok(client)
    }

    /// Ends the sessions that no client can come back to, or that have been idle too long.
    pub(super) fn sweep(&self, now: Instant) {
        let is_awaited = |entry: &Entry| entry.named_at.is_some_and(|at| now < at + SESSION_IDLE);
        self.entries.lock().retain(|_, entry| !entry.is_detached() || is_awaited(entry));
    }
}

/// A connection's session, opened by its first call.
#[derive(Clone, Default)]
pub(super) struct Slot(Arc<Mutex<Option<Arc<Client>>>>);

/// A socket whose calls all carry the same [`Slot`].
pub(super) struct Connection {
    socket: TcpStream,
    slot: Slot,
}

impl Connection {
    pub(super) fn new(socket: TcpStream) -> Self {
        Self { socket, slot: Slot::default() }
    }
}

impl Connected for Connection {
    type ConnectInfo = Slot;

    fn connect_info(&self) -> Slot {
        self.slot.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(slot: &Slot, cookie: Option<Token>) -> Request<()> {
        let mut request = Request::new(());
        request.extensions_mut().insert(slot.clone());
        if let Some(token) = cookie {
            request.metadata_mut().insert("cookie", format!("other=1; {COOKIE}={token}").parse().unwrap());
        }
        request
    }

    #[test]
    fn a_session_lasts_as_long_as_its_connection() {
        let (clients, slot) = (Clients::new(Options::default()), Slot::default());
        let token = clients.of(&request(&slot, None)).unwrap().token;
        clients.sweep(Instant::now() + 2 * SESSION_IDLE);
        assert_eq!(clients.of(&request(&slot, None)).unwrap().token, token);
        assert_ne!(clients.of(&request(&Slot::default(), None)).unwrap().token, token);
        drop(slot);
        clients.sweep(Instant::now());
        assert!(clients.entries.lock().is_empty());
    }

    #[test]
    fn a_cookie_outlives_the_connection_and_then_fails_loudly() {
        let (clients, slot) = (Clients::new(Options::default()), Slot::default());
        let token = clients.of(&request(&slot, None)).unwrap().token;
        clients.of(&request(&slot, Some(token))).unwrap();
        drop(slot);
        clients.sweep(Instant::now());
        assert_eq!(clients.of(&request(&Slot::default(), Some(token))).unwrap().token, token);
        clients.sweep(Instant::now() + 2 * SESSION_IDLE);
        let status = clients.of(&request(&Slot::default(), Some(token))).err().unwrap();
        assert_eq!(status.code(), tonic::Code::FailedPrecondition);
    }

    #[test]
    fn sessions_are_bounded() {
        let clients = Clients::new(Options::default());
        let mut held: Vec<_> = (0..MAX_SESSIONS).map(|_| clients.open().unwrap()).collect();
        assert_eq!(clients.open().err().unwrap().kind, ErrorKind::Exhausted);
        held.pop();
        assert!(clients.open().is_ok());
    }
}
