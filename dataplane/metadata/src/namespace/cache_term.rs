//! How long a client may reuse an answer.
//!
//! There are two ways to earn that right, and they have the same term. A volume's only client may let its kernel
//! cache (see `sessions`), and any client can get a cache grant (see `cache_grants`).

use std::time::Duration;

/// How long an answer may be reused, from when its request was sent. It is also about the longest that a dead client
/// delays a mutation, or a lone client delays a second mount.
pub const TERM: Duration = Duration::from_secs(1);
pub const TERM_MS: u64 = TERM.as_millis() as u64;

/// Allows for clocks that run at different rates.
pub const MARGIN: Duration = Duration::from_millis(100);

/// How long the owner assumes that an answer is being reused.
pub const HONOURED: Duration = TERM.saturating_add(MARGIN);
