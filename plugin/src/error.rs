//! Failures of requests to the API server, in words for people.

use std::time::Duration;

use http::{StatusCode, Uri};
use kube::client::AuthError;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("the API server refused your credentials: log in again, or choose another --context")]
    Unauthenticated,
    /// The server's own message names the object, and for a lack of rights the user and the verb.
    #[error("Error from server ({}): {message}", reason(*.code))]
    Refused { code: u16, message: String },
    #[error("cannot get the credentials that the kubeconfig names: {0}")]
    Credentials(String),
    #[error("cannot reach the API server at {server}: {cause}")]
    Unreachable { server: Uri, cause: String },
    #[error("the API server at {server} did not answer in {} s", .timeout.as_secs())]
    TimedOut { server: Uri, timeout: Duration },
    #[error("cannot open a WebSocket, which any proxy on the way to the API server must allow: {0}")]
    WebSocket(String),
    #[error("{0}")]
    Other(String),
}

/// An HTTP status as Kubernetes spells its reasons, such as `NotFound`.
fn reason(code: u16) -> String {
    let phrase = StatusCode::from_u16(code).ok().and_then(|status| status.canonical_reason());
    phrase.map_or_else(|| code.to_string(), |phrase| phrase.replace(' ', ""))
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

impl ApiError {
    /// The text of some of these errors quotes a credential plugin's output, which may have a token.
    fn credentials(error: &AuthError) -> Self {
        Self::Credentials(match error {
            AuthError::AuthExecRun { cmd, out } => {
                format!("{cmd} failed with {}. {}", out.status, String::from_utf8_lossy(&out.stderr).trim())
            }
            AuthError::AuthExecParse(_) => "its plugin printed no valid ExecCredential".into(),
            other => other.to_string(),
        })
    }

    /// Rewords an error of `kube`, whose own text repeats each cause and dumps the server's answer.
    pub(crate) fn new(error: kube::Error, server: &Uri) -> Self {
        match error {
            kube::Error::Api(status) if status.code == StatusCode::UNAUTHORIZED.as_u16() => {
                Self::Unauthenticated
            }
            kube::Error::Api(status) => Self::Refused { code: status.code, message: status.message },
            kube::Error::Auth(error) => Self::credentials(&error),
            kube::Error::Service(ref error) if let Some(error) = error.downcast_ref() => {
                Self::credentials(error)
            }
            kube::Error::Service(_) | kube::Error::HyperError(_) => {
                Self::Unreachable { server: server.clone(), cause: root_cause(&error) }
            }
            kube::Error::UpgradeConnection(error) => Self::WebSocket(error.to_string()),
            other => Self::Other(other.to_string()),
        }
    }
}
