//! Why a call or a connection failed.

use std::{fmt, io};

use millrace_core::record::DecodeError;

/// A failure of the transport itself. A handler's own errors travel in the heads of its replies.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The connection could not be made, or broke. The request may or may not have been carried out.
    #[error("{0}")]
    Connection(String),
    /// One end did not accept the other's credential or protocol version.
    #[error("authentication failed: {0}")]
    Refused(String),
    /// A message was malformed or beyond the limits.
    #[error("protocol error: {0}")]
    Protocol(String),
}

impl Error {
    pub(crate) fn closed() -> Self {
        Self::Connection("the connection closed".into())
    }

    pub(crate) fn timed_out() -> Self {
        Self::Connection("timed out".into())
    }

    pub(crate) fn token_expired() -> Self {
        Self::Refused("the token has expired".into())
    }

    pub(crate) fn reply_too_large() -> Self {
        Self::Protocol("the reply is larger than was asked for".into())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Connection(error.to_string())
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::Protocol(error.to_string())
    }
}

/// Logs the end of a connection. Connections come and go, so only a refusal or a broken protocol is a warning.
pub fn log_end(peer: impl fmt::Display, outcome: Result<(), Error>) {
    match outcome {
        Ok(()) | Err(Error::Connection(_)) => tracing::debug!(%peer, ?outcome, "connection ended"),
        Err(error) => tracing::warn!(%peer, %error, "closed a connection"),
    }
}
