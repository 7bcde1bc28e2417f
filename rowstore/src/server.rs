//! Serving gRPC and HTTP on a socket.

use std::net::SocketAddr;

use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Response, Status};

use crate::Error;

/// Large enough that a stream of 1 MiB messages does not wait for window updates.
const HTTP2_WINDOW_BYTES: u32 = 8 << 20;

pub type Reply<T> = Result<Response<T>, Status>;

#[allow(clippy::unnecessary_wraps, reason = "it is the last line of every handler")]
pub fn reply<T>(response: T) -> Reply<T> {
    Ok(Response::new(response))
}

/// Returns the listener and the address that it got.
pub async fn listen(addr: SocketAddr) -> Result<(TcpListener, SocketAddr), Error> {
    let bound =
        TcpListener::bind(addr).await.and_then(|listener| listener.local_addr().map(|addr| (listener, addr)));
    bound.map_err(|source| Error::Listen { addr, source })
}

pub async fn serve(listener: TcpListener, routes: Routes) {
    let served = Server::builder()
        .accept_http1(true)
        .initial_stream_window_size(HTTP2_WINDOW_BYTES)
        .initial_connection_window_size(HTTP2_WINDOW_BYTES)
        .add_routes(routes)
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
    if let Err(error) = served.await {
        tracing::error!(%error, "a server of the row store stopped");
    }
}
