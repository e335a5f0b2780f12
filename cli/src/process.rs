//! What is set up for the process as a whole: signals, limits and its probes.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use millrace_telemetry::access::Access;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Raises the soft limits to the hard ones, since drives keep files open and RDMA pins its buffers.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let most = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: most, maximum: most });
    }
}

/// Whether the process was started with SIGHUP ignored, as by `nohup`.
fn ignores_hang_up() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).is_some_and(|mask| mask & 1 == 1)
}

/// A token that is cancelled by the first SIGTERM, SIGINT or SIGHUP. A second SIGINT ends the process at once.
pub fn stop_on_signal() -> Result<CancellationToken> {
    let heeds_hang_up = !ignores_hang_up();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hang_up.recv(), if heeds_hang_up => {}
        }
        drop(guard);
        interrupt.recv().await;
        std::process::exit(130);
    });
    Ok(stop)
}

/// Serves the probes in the background, and the metrics to those whom `access` allows.
pub async fn serve_probes(address: SocketAddr, access: Access) -> Result<()> {
    millrace_telemetry::serve(address, access)
        .await
        .with_context(|| format!("cannot serve metrics on {address}"))
}
