//! The operator, which turns StorageClusters, Datasets and claims into pods, volumes and records in a pool.
//!
//! Each reconciler observes, plans with pure functions, applies, and reports in the object's status. The objects that
//! it applies are built as typed values, in `objects` modules that do no I/O.
//!
//! | Module | Job |
//! |---|---|
//! | `cluster`, `dataset`, `volume`, `snapshot`, `grant`, `backup` | The reconcilers. |
//! | `team` | Holding each namespace to its quota and its limits. |
//! | `survey`, `scheduling` | Polling the pools, and labelling nodes by the answers. |
//! | `pool` | The connections to the pools, and the names that each is reached by. |
//! | `kube` | What the reconcilers share of the Kubernetes API. |
//! | `monitoring` | The metrics token, the metrics relay, and conditions as gauges. |
//!
//! # Invariants
//!
//! - Only the elected replica reconciles, and a replica that loses the election exits.
//! - What must outlast the process is in a Kubernetes object or in a pool. Its memory has only caches.
//! - Data is never deleted on the word of a cache. The API server is asked again first.
//! - Only these have finalizers: a volume that is deleted with its claim, a claim whose volume is being made, and a
//!   StorageCluster that is to be erased. Anything else can be deleted while the operator is down.
//!
//! # Trade-offs
//!
//! A pool's state is in no Kubernetes object, so it is polled, and a status can be a few seconds old. In return the
//! data plane knows nothing of Kubernetes, and keeps serving while the operator is down.

mod accounting;
mod backup;
mod cluster;
mod context;
mod csi;
mod dataset;
mod grant;
mod kube;
mod monitoring;
mod pod_options;
mod pool;
mod run;
mod scheduling;
mod settings;
mod snapshot;
mod survey;
mod team;
mod volume;

pub use crate::{monitoring::relay::RelaySettings, pod_options::PodOptions, run::run, settings::Settings};
