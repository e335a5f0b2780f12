//! Logging to standard error.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

/// Starts logging as `RUST_LOG` says, or else by `default_filter`, which has the same syntax.
pub fn init_logs(default_filter: &str) {
    match EnvFilter::try_from_default_env() {
        Ok(filter) => log_through(filter),
        Err(_) => init_logs_at(default_filter),
    }
}

/// Starts logging by `filter`, whatever `RUST_LOG` says.
pub fn init_logs_at(filter: &str) {
    log_through(EnvFilter::new(filter));
}

fn log_through(filter: EnvFilter) {
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();
}
