//! Who may read a process's metrics, which name tenants' pods and volumes.

use std::path::{Path, PathBuf};

use axum::http::{HeaderMap, StatusCode, header::AUTHORIZATION};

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

impl Access {
    /// On refusal, the status and the text to answer with.
    pub(crate) fn check(&self, headers: &HeaderMap) -> Result<(), (StatusCode, &'static str)> {
        let offered = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let offered = offered.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        match self {
            Self::Anyone => Ok(()),
            Self::Token(file) if offered.is_some_and(|(_, token)| is_token(file, token)) => Ok(()),
            Self::Token(_) => Err((
                StatusCode::UNAUTHORIZED,
                "send the token of the Secret millrace-metrics as a bearer token\n",
            )),
            Self::Nobody => Err((StatusCode::NOT_FOUND, "this process serves only its probes\n")),
        }
    }
}
