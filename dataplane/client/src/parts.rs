//! The result of a read is a list of *parts*, which share the buffers that the bytes arrived in.

use std::sync::LazyLock;

use bytes::Bytes;
use millrace_core::layout::DEFAULT_CELL_BYTES;

const ZEROS_BYTES: u64 = DEFAULT_CELL_BYTES as u64;

/// Adds a hole of `len` bytes. All holes share one buffer.
pub fn push_zeros(parts: &mut Vec<Bytes>, mut len: u64) {
    static ZEROS: LazyLock<Bytes> = LazyLock::new(|| vec![0; ZEROS_BYTES as usize].into());
    while len > 0 {
        parts.push(ZEROS.slice(..len.min(ZEROS_BYTES) as usize));
        len = len.saturating_sub(ZEROS_BYTES);
    }
}

/// Up to `len` of the bytes that follow the first `skip`, with no copy.
pub fn slice(parts: &[Bytes], mut skip: usize, mut len: usize) -> Vec<Bytes> {
    let mut kept = Vec::new();
    for part in parts {
        let start = skip.min(part.len());
        let count = len.min(part.len() - start);
        if count > 0 {
            kept.push(part.slice(start..start + count));
        }
        skip -= start;
        len -= count;
    }
    kept
}
