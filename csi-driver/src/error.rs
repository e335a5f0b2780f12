//! Why a call failed. The text is what a user reads in `kubectl describe`.

use std::{io, path::PathBuf, time::Instant};

use millrace_protocol::error::Error as MetadataError;
use millrace_telemetry::metrics::{Counter, Histogram, outcome};
use tonic::{Code, Response, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the request has no {0}")]
    Missing(&'static str),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    OutOfRange(String),
    #[error("the volume {0} does not exist")]
    NoSuchVolume(String),
    #[error("the listing's token is not one that was given out")]
    Token,
    #[error("nothing is published at {0}")]
    NotPublished(PathBuf),
    #[error("{0}")]
    Differs(String),
    #[error("the volume is for one pod, and is mounted at {0}")]
    Taken(PathBuf),
    #[error("another call for {0} is in progress")]
    Busy(PathBuf),
    #[error("{0}")]
    Unavailable(String),
    #[error(
        "the client daemon of StorageCluster {cluster} does not answer on this node ({source}): check that its pod runs here, and spec.clients"
    )]
    NoDaemon { cluster: String, source: io::Error },
    #[error("cannot {step} {path}: {source}")]
    Step { step: &'static str, path: PathBuf, source: io::Error },
    #[error(transparent)]
    Pool(#[from] MetadataError),
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Missing(_) | Error::Invalid(_) | Error::Pool(MetadataError::Invalid(_)) => {
                Code::InvalidArgument
            }
            Error::OutOfRange(_) => Code::OutOfRange,
            Error::NoSuchVolume(_) | Error::NotPublished(_) | Error::Pool(MetadataError::NoSuchVolume) => {
                Code::NotFound
            }
            Error::Differs(_) | Error::Pool(MetadataError::Conflict(_)) => Code::AlreadyExists,
            Error::Taken(_) | Error::Pool(MetadataError::Mounted(_)) => Code::FailedPrecondition,
            Error::Busy(_) | Error::Token => Code::Aborted,
            Error::Pool(MetadataError::TooSmall(_)) => Code::ResourceExhausted,
            Error::Unavailable(_)
            | Error::NoDaemon { .. }
            | Error::Pool(
                MetadataError::Unavailable(_) | MetadataError::Halted(_) | MetadataError::LocallyOwned { .. },
            ) => Code::Unavailable,
            Error::Step { .. } | Error::Pool(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

pub fn required<'a>(field: &'static str, value: &'a str) -> Result<&'a str, Error> {
    if value.is_empty() { Err(Error::Missing(field)) } else { Ok(value) }
}

/// Times, counts and logs a call.
pub async fn respond<T>(
    method: &'static str,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<Response<T>, Status> {
    static CALLS: Counter<2> = Counter::new("csi_calls", "CSI calls", ["method", "result"]);
    static SECONDS: Histogram<1> =
        Histogram::seconds("csi_call_seconds", "How long CSI calls took", ["method"]);
    let began = Instant::now();
    let result = call.await;
    SECONDS.with([method]).observe(began.elapsed().as_secs_f64());
    CALLS.with([method, outcome(&result)]).inc();
    Ok(Response::new(result.inspect_err(|error| tracing::warn!(method, %error, "a CSI call failed"))?))
}
