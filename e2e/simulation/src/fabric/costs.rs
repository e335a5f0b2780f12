//! What work costs a thread.

use std::time::Duration;

pub const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// What a call costs apart from its bytes. It is charged in full to both ends.
    pub call: Duration,
    /// What a write of one MiB costs the one task of its native channel, which no other thread can share. A read of any
    /// size is charged this too, though it costs that task less: its work is all on other tasks.
    pub small_request: Duration,
    /// The same, for a write of the largest size. Any of over a MiB is charged this.
    pub large_request: Duration,
    /// The rest are for one MiB.
    pub copy: Duration,
    pub checksum: Duration,
    /// For making one cell of parity at 4+2.
    pub parity: Duration,
}

/// Scales the cost of a MiB to so many bytes.
pub fn scaled(cost: Duration, bytes: usize) -> Duration {
    cost.mul_f64(bytes as f64 / MIB as f64)
}
