//! Object storage and HTTP, for imports, the archive and exports.
//!
//! Invariants:
//! - Credentials come only from what the user named: a Secret, the usual variables, or a web identity. No library's
//!   credential chain is used, so nothing can fall back to a node's identity or ask a metadata address.
//! - Every request goes through [`web::Web`], which retries it and bounds the answer.
//! - A URL can hold a signature, and an answer can hold anything, so neither reaches an error or a log.
//!
//! `object_store` writes, reads and deletes the objects of the archive and of exports. Listings, and the reads of an
//! import, use `rusty-s3`, because `object_store` fails a whole listing on one key such as `a//b`, which an import must
//! name or skip, and cannot list unfinished uploads.

pub mod s3;
pub mod web;

mod error;
mod secrets;
mod xml;

pub use error::{Error, Result};
pub use secrets::Secrets;
