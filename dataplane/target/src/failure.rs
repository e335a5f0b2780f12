//! Giving a drive up.

use std::{
    io,
    sync::{Arc, OnceLock},
};

use millrace_protocol::target::Error;

use crate::backend::BlobFile;

/// Why a drive has been given up, if it has. The first reason stays. A drive and its log share one.
#[derive(Clone, Default)]
pub(crate) struct Failure(Arc<OnceLock<String>>);

impl Failure {
    pub fn reason(&self) -> Option<&str> {
        self.0.get().map(String::as_str)
    }

    pub fn set(&self, reason: String) {
        let _ = self.0.set(reason);
    }

    /// Fails if the drive has been given up.
    pub fn check(&self) -> Result<(), Error> {
        self.reason().map_or(Ok(()), |reason| Err(Error::Unavailable(reason.into())))
    }

    /// Flushes a file. Unless the file has merely been removed, a failure fails the drive: what it lost is unknown.
    pub async fn flush(&self, file: &dyn BlobFile) -> Result<(), Error> {
        file.flush().await.map_err(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                self.set(format!("a flush failed: {error}"));
            }
            Error::Unavailable(error.to_string())
        })
    }
}
