//! The HTTP endpoint for operators: readiness, metrics, the status as text, and the dashboard.
//!
//! Every page is a rendering of one [`Report`]. Nothing is gathered while nobody asks.

mod host;
mod metrics;
mod report;
mod text;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::{self, HeaderName};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
pub use host::Hosts;
pub use report::Report;
use tideline_query::Engine;
use tokio::net::TcpListener;
use tokio::sync::Mutex;

use crate::dashboard;

/// The browser may run and load only what this server sends, and keeps none of it.
const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

/// A bound port, and the names by which it may be reached.
pub struct Listener {
    pub port: TcpListener,
    pub hosts: Hosts,
}

/// What the pages are about. It is served from before the replica has started. Clones share it.
#[derive(Clone, Default)]
pub struct Subject(Arc<Shared>);

#[derive(Default)]
struct Shared {
    is_ready: AtomicBool,
    engine: OnceLock<Engine>,
    /// Held while a page is made, so that all who ask take one core between them.
    latest: Arc<Mutex<Option<Report>>>,
}

impl Subject {
    /// Gives the pages their content.
    pub fn attach(&self, engine: &Engine) {
        self.0.engine.get_or_init(|| engine.clone());
    }

    /// Says for good that the tables chosen at start can be read.
    pub fn set_ready(&self) {
        self.0.is_ready.store(true, Ordering::Relaxed);
    }

    fn is_ready(&self) -> bool {
        self.0.is_ready.load(Ordering::Relaxed)
    }

    /// Renders a report no older than `max_age`. That takes a while with many tables, so it is kept off the
    /// threads that carry the cluster's messages.
    pub async fn page<R: IntoResponse>(
        &self,
        max_age: Duration,
        render: impl FnOnce(&Report) -> R + Send + 'static,
    ) -> Response {
        let Some(engine) = self.0.engine.get().cloned() else {
            let starting = "The replica is starting: it opens its data directory and joins the cluster.\n";
            return (StatusCode::SERVICE_UNAVAILABLE, starting).into_response();
        };
        let (is_ready, runtime) = (self.is_ready(), tokio::runtime::Handle::current());
        let mut latest = self.0.latest.clone().lock_owned().await;
        let page = tokio::task::spawn_blocking(move || {
            latest.take_if(|report| report.made_at.elapsed() >= max_age);
            render(latest.get_or_insert_with(|| runtime.block_on(Report::gather(&engine, is_ready))))
                .into_response()
        });
        page.await.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
    }
}

async fn ready(State(subject): State<Subject>) -> (StatusCode, &'static str) {
    match subject.is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready: see `tideline status`\n"),
    }
}

pub async fn serve(Listener { port, hosts }: Listener, subject: Subject) -> anyhow::Result<()> {
    let routes = Router::new()
        .route(
            "/metrics",
            get(async |State(subject): State<Subject>| subject.page(Duration::ZERO, metrics::render).await),
        )
        .route(
            "/status",
            get(async |State(subject): State<Subject>| subject.page(Duration::ZERO, text::render).await),
        )
        .merge(dashboard::routes())
        .layer(from_fn_with_state(hosts, host::check))
        // It tells no secret, and a load balancer may send any name.
        .route("/ready", get(ready))
        .layer(map_response(async |response: Response| (HEADERS, response)));
    axum::serve(port, routes.with_state(subject)).await.context("the HTTP server failed")
}
