//! The wall clock. This is the only place where simulated code reads it.
//!
//! The wall clock labels things: a file's times, a backup's age, the end of a stay in the trash. It can jump, so
//! timeouts and leases use `tokio::time::Instant`, which the simulation controls.

use std::time::{Duration, UNIX_EPOCH};

/// The time since the Unix epoch, or zero if the clock is set before it.
#[expect(clippy::disallowed_methods, reason = "the one reading of the wall clock")]
pub fn since_epoch() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Seconds since the Unix epoch.
pub fn unix_seconds() -> u64 {
    since_epoch().as_secs()
}
