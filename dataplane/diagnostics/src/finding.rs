//! The results of `millrace doctor`. The plugin reads them as JSON from each node's pod.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Level {
    Ok,
    /// It does not apply here, or cannot be seen.
    Skipped,
    Warning,
    Error,
}

/// The result of one check.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    /// The node that was checked, or empty for this machine.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub node: String,
    pub check: String,
    pub level: Level,
    pub message: String,
    /// What to do about a warning or an error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Finding {
    /// The name of the check of GPUDirect Storage, which matters only on nodes that stage Datasets.
    pub const GPU_DIRECT_CHECK: &str = "gpudirect";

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
