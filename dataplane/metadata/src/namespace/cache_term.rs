//! How long a client may reuse an answer.

use std::time::Duration;

/// How long a client's cache grants last, from when it sent the request that renewed them. It is also about the
/// longest that a dead client delays a mutation.
pub const TERM: Duration = Duration::from_secs(1);
pub const TERM_MS: u64 = TERM.as_millis() as u64;

/// Allows for clocks that run at different rates.
const MARGIN: Duration = Duration::from_millis(100);

/// How long the owner assumes that an answer is being reused.
pub const HONOURED: Duration = TERM.saturating_add(MARGIN);

/// For how long an answer about a snapshot may be reused, with no grant: ten years.
pub const FOR_GOOD_MS: u64 = 10 * 365 * 24 * 3600 * 1000;
