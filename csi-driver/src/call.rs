//! What the calls of both services have in common.

use std::time::Instant;

use millrace_telemetry::metrics::{Counter, Histogram, outcome};
use tonic::{Response, Status};

use crate::error::Error;

static CALLS: Counter<2> = Counter::new("csi_calls", "CSI calls", ["method", "result"]);
static SECONDS: Histogram<1> = Histogram::seconds("csi_call_seconds", "How long CSI calls took", ["method"]);

/// Checks that a field of a request is set. Protobuf gives a missing string as an empty one.
pub fn required<'a>(field: &'static str, value: &'a str) -> Result<&'a str, Error> {
    if value.is_empty() { Err(Error::Missing(field)) } else { Ok(value) }
}

/// Runs a call, times and counts it, and logs its failure.
pub async fn respond<T>(
    method: &'static str,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<Response<T>, Status> {
    let began = Instant::now();
    let result = call.await;
    SECONDS.with([method]).observe(began.elapsed().as_secs_f64());
    CALLS.with([method, outcome(&result)]).inc();

    match result {
        Ok(response) => Ok(Response::new(response)),
        Err(error) => {
            tracing::warn!(method, %error, "a CSI call failed");
            Err(error.into())
        }
    }
}
