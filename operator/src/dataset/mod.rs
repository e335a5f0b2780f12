//! Turns a Dataset into imports, a read-only claim, and staged copies on the selected nodes.
//!
//! A Dataset's state is its record in the pool. The reconciler writes what the spec wants into that record, runs an
//! import Job while the record asks for one, and reports what the record and the client nodes say. A Dataset has no
//! finalizer: `sweep` notices that it has gone. `runs`, `status` and the builders in `objects` do no I/O.
//!
//! # Invariants
//!
//! - Pods that use one claim at the same time all get the same revision.
//! - An import has only its own namespace's credentials, and a token for the Dataset's own volume.
//! - A Dataset's status tells nothing of another namespace's Dataset that is not shared with it.
//! - Data goes to the trash only when its Dataset was deleted from this Kubernetes cluster, and no pod can be using it.
//!
//! A step that fails does not fail the reconciliation. It becomes the reason why the Dataset is not Ready.

pub mod meter;
pub mod names;
pub mod rest;
pub mod sweep;

mod adoption;
mod converge;
mod error;
mod hindrance;
mod import;
mod locks;
mod objects;
mod reconcile;
mod record;
mod runs;
mod serving;
mod sharing;
mod status;
mod writers;

pub use self::reconcile::{State, reconcile};
