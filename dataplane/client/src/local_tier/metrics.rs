//! The local tier's metrics.

use millrace_telemetry::metrics::{Counter, Gauge};

pub static BACKLOG: Gauge<0> =
    Gauge::new("local_tier_backlog_bytes", "Bytes that are only on this node, and have yet to drain", []);
pub static OLDEST: Gauge<0> =
    Gauge::new("local_tier_oldest_seconds", "How long the oldest file of the backlog has been in it", []);
pub static DRAINED: Counter<0> =
    Counter::new("local_tier_drained_bytes", "Bytes sent from the local tier to the pool", []);
pub static READ: Counter<0> =
    Counter::new("local_tier_read_bytes", "Bytes that applications read from the local tier", []);
pub static OVERFLOWS: Counter<0> =
    Counter::new("local_tier_overflows", "Files that the local tier had no room for", []);
