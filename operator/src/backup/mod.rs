//! Backups of claims and Datasets off the site, and new claims that start with one.
//!
//! The work is done by a Job in the namespace, with that namespace's Secret for the bucket, and a token for one volume.
//! The operator never sees the bucket or the key.

pub mod restore;

mod job;
mod reconcile;

pub use self::reconcile::reconcile;
