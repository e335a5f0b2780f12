//! Holding each namespace to its ResourceQuota and to the StorageCluster's `spec.namespaces`.
//!
//! Kubernetes counts only claims against a quota. The operator therefore does two things for a namespace's Datasets and
//! snapshots. It lets them grow only while the quota has room beside the namespace's claims (`quota`). And it keeps a
//! *ledger*, a claim that asks for as much as they take and is never bound, so that the quota shows them and leaves
//! that much less for claims (`ledger`). `crate::accounting` keeps the ledgers and the pools up to date.

pub mod ledger;
pub mod policy;

mod quota;

pub use self::quota::{Error, Quotas};
