//! Provisions, expands, changes and reclaims the volumes of claims, by calling the CSI Controller service as the upstream
//! sidecars would. It uses their annotations and their finalizer, so either can take over from the other.
//!
//! A volume is never stranded in its pool. Its claim has a finalizer from before the volume is made until a
//! PersistentVolume names it, and the PersistentVolume has one until its reclaim policy has been carried out.

mod attributes;
mod claim;
mod error;
mod expand;
mod objects;
mod provision;
mod reclaim;

pub use self::{claim::reconcile as reconcile_claim, reclaim::reconcile as reconcile_volume};
