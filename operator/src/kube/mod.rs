//! What the reconcilers share of the Kubernetes API: the client, the controller loop, conditions, pieces of objects,
//! and questions about nodes, pods and PersistentVolumes.

pub mod build;
pub mod cache;
pub mod conditions;
pub mod controller;
pub mod definitions;
pub mod error;
pub mod jobs;
pub mod limits;
pub mod nodes;
pub mod pods;
pub mod reserved;
pub mod volumes;

mod backoff;
mod client;
mod digest;
mod enforce;
mod meta;
mod write;

pub use self::{
    client::Kubernetes,
    digest::{digest, digest_object},
    meta::{has_finalizer, is_deleted, is_older_than, time_at, unix_s_of},
    write::Object,
};
