//! Snapshots of claims, and their schedules.
//!
//! A snapshot in a pool is labelled with its object's name and UID, and with the UID of the definition. Like a Dataset,
//! a Snapshot has no finalizer: `sweep` notices that it has gone.

pub mod schedule;
pub mod sweep;

mod reconcile;

pub use self::{reconcile::reconcile, schedule::reconcile as reconcile_schedule};
