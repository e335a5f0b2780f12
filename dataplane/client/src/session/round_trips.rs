//! The count of this process's calls to volumes' owners.

use millrace_protocol::metadata::Call;
use millrace_telemetry::metrics::Counter;

static ROUND_TRIPS: Counter<1> = Counter::new(
    "client_round_trips",
    "Calls to volumes' owners: query, mutation, or session for heartbeats, long polls and other upkeep",
    ["kind"],
);

/// Counts a call that is about to be sent. It counts once, even if a failover has it sent again.
pub fn count(call: &Call) {
    let kind = match call {
        Call::Query(..) | Call::QueryWithGrant { .. } => "query",
        Call::Mutate(..) => "mutation",
        _ => "session",
    };
    ROUND_TRIPS.with([kind]).inc();
}
