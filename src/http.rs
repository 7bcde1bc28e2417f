//! The HTTP endpoint for operators.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::TcpListener;

/// Whether the tables chosen at start can be read. Once set, it stays set.
#[derive(Clone, Default)]
pub struct Readiness(Arc<AtomicBool>);

impl Readiness {
    pub fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn report(&self) -> (StatusCode, &'static str) {
        match self.0.load(Ordering::Relaxed) {
            true => (StatusCode::OK, "ready\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "not ready: see `SELECT * FROM tideline.tables`\n"),
        }
    }
}

pub async fn serve(listener: TcpListener, readiness: Readiness) -> anyhow::Result<()> {
    let routes = Router::new().route("/ready", get(async move || readiness.report()));
    axum::serve(listener, routes).await.context("the HTTP server failed")
}
