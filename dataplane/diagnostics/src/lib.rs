//! Finding out why storage is slow or will not work. The JSON field names are an interface.

pub mod advice;
pub mod hardware;
pub mod machine;
pub mod network;
pub mod usage;

#[cfg(test)]
mod fixture;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Level {
    Ok,
    /// It does not apply here, or cannot be seen.
    Skipped,
    Warning,
    Error,
}

/// One result of `millrace doctor`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub node: String,
    pub check: String,
    pub level: Level,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Finding {
    fn new(check: &str, level: Level, message: impl Into<String>, fix: Option<String>) -> Self {
        Self { node: String::new(), check: check.into(), level, message: message.into(), fix }
    }

    pub fn ok(check: &str, message: impl Into<String>) -> Self {
        Self::new(check, Level::Ok, message, None)
    }

    pub fn skipped(check: &str, message: impl Into<String>) -> Self {
        Self::new(check, Level::Skipped, message, None)
    }

    pub fn warning(check: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(check, Level::Warning, message, Some(fix.into()))
    }

    pub fn error(check: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(check, Level::Error, message, Some(fix.into()))
    }
}
