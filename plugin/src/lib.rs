//! Reaching a pool from outside its Kubernetes cluster, as `kubectl millrace` does.
//!
//! Everything goes through the API server, with the user's own kubeconfig and rights. The pool's keys never leave the
//! cluster: a command that needs them runs as `millrace` in a storage pod. This crate adds what only Kubernetes knows,
//! such as which claim has which volume. `docs/concepts/security.md` lists the rights that each command needs.
//!
//! A check that guards a change fails if the user may not read what it needs. A refusal is never taken for an empty
//! list. Only names that merely decorate a report are left out in silence.
//!
//! The pods may run another release than this process, so the command lines sent to them, and the JSON that they
//! answer with, are an interface.

pub mod doctor;
pub mod profile;
pub mod snapshots;
pub mod status;
pub mod usage;
pub mod volumes;

mod claims;
mod cluster;
mod config;
mod error;
mod exec;
mod failover;
#[cfg(test)]
mod fixture;
mod pods;
mod preflight;
mod undelete;

pub use self::{
    cluster::{Cluster, Settings},
    error::ApiError,
    undelete::Undelete,
};
