//! Who may read a process's metrics, which name tenants' pods and volumes.

use std::path::{Path, PathBuf};

use axum::{
    http::{
        HeaderMap, StatusCode,
        header::{AUTHORIZATION, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};

#[derive(Clone)]
pub enum Access {
    Anyone,
    /// Whoever sends the token in this file as a bearer token. The file is read for each request, so it may appear
    /// late, or change.
    Token(PathBuf),
    /// Only the probes are served.
    Nobody,
}

/// Whether `offered` is the token in the file. Nothing matches a file that is missing or empty.
pub fn is_token(file: &Path, offered: &str) -> bool {
    let token = std::fs::read_to_string(file).unwrap_or_default();
    // These digests are compared in constant time.
    let digest = |text: &str| blake3::hash(text.trim().as_bytes());
    !token.trim().is_empty() && digest(&token) == digest(offered)
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

/// Why a request gets no metrics.
pub(crate) enum Refusal {
    WrongToken,
    NotServed,
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, reason) = match self {
            Self::WrongToken => (
                StatusCode::UNAUTHORIZED,
                "send the token of the Secret millrace-metrics as a bearer token\n",
            ),
            Self::NotServed => (StatusCode::NOT_FOUND, "this process serves only its probes\n"),
        };
        (status, [(WWW_AUTHENTICATE, "Bearer")], reason).into_response()
    }
}

impl Access {
    /// Whether a request with these headers may read the metrics.
    pub(crate) fn check(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        match self {
            Self::Anyone => Ok(()),
            Self::Token(file) if bearer_token(headers).is_some_and(|token| is_token(file, token)) => Ok(()),
            Self::Token(_) => Err(Refusal::WrongToken),
            Self::Nobody => Err(Refusal::NotServed),
        }
    }
}
