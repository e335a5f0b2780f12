//! What every process offers its operator: logs, `/healthz`, `/readyz` and `/metrics`.

pub mod access;
pub mod metrics;
pub mod scrape;

use std::{
    io::{self, IsTerminal},
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
};

use axum::{
    Router,
    extract::State,
    http::{
        HeaderMap, StatusCode,
        header::{CONTENT_TYPE, WWW_AUTHENTICATE},
    },
    response::IntoResponse,
    routing::get,
};
use tracing_subscriber::EnvFilter;

use crate::access::Access;

static READY: AtomicBool = AtomicBool::new(false);

/// Logs to standard error, as `RUST_LOG` says or else at `default_level`.
pub fn init_logs(default_level: &str) {
    match EnvFilter::try_from_default_env() {
        Ok(filter) => log_through(filter),
        Err(_) => init_logs_at(default_level),
    }
}

/// The same, whatever `RUST_LOG` says.
pub fn init_logs_at(level: &str) {
    log_through(EnvFilter::new(level));
}

fn log_through(filter: EnvFilter) {
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).init();
}

/// Sets the answer of `/readyz`.
pub fn set_ready(ready: bool) {
    READY.store(ready, Ordering::Relaxed);
}

/// Serves the probes and metrics in the background. Anyone may read the probes.
pub async fn serve(address: SocketAddr, access: Access) -> io::Result<()> {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let readiness = async || match READY.load(Ordering::Relaxed) {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready: see the log\n"),
    };
    let metrics = async |State(access): State<Access>, headers: HeaderMap| match access.check(&headers) {
        Ok(()) => ([(CONTENT_TYPE, OPEN_METRICS)], metrics::render()).into_response(),
        Err((status, reason)) => (status, [(WWW_AUTHENTICATE, "Bearer")], reason).into_response(),
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .with_state(access);
    let listener = tokio::net::TcpListener::bind(address).await?;
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
