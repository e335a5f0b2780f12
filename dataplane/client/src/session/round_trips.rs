//! The count of this process's calls to volumes' owners.

use std::cell::Cell;

use millrace_protocol::metadata::Call;
use millrace_telemetry::metrics::Counter;

static ROUND_TRIPS: Counter<1> = Counter::new(
    "client_round_trips",
    "Calls to volumes' owners: query, mutation, or session for heartbeats, long polls and other upkeep",
    ["kind"],
);

tokio::task_local! {
    /// The calls of the work that [`count_during`] is running.
    static DURING: Cell<u32>;
}

/// Counts a call that is about to be sent. It counts once, even if a failover has it sent again.
pub fn count(call: &Call) {
    let kind = match call {
        Call::Query(..) | Call::QueryWithGrant { .. } => "query",
        Call::Mutate(..) => "mutation",
        _ => "session",
    };
    ROUND_TRIPS.with([kind]).inc();
    let _ = DURING.try_with(|trips| trips.set(trips.get().saturating_add(1)));
}

/// Runs `work`, and adds the calls that it sends to `trips`. Those of tasks that it starts are left out.
pub async fn count_during<T>(trips: &mut u32, work: impl Future<Output = T>) -> T {
    let counted = async {
        let outcome = work.await;
        *trips = trips.saturating_add(DURING.with(Cell::get));
        outcome
    };
    DURING.scope(Cell::new(0), counted).await
}
