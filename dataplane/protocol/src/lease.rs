//! An engine's time-to-live on keys.

use serde::{Deserialize, Serialize};

/// The engine's id for a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lease(pub i64);
