//! Requests and replies, and the limits on their sizes.

use std::sync::Arc;

use millrace_core::{buffer::Buffer, layout::MAX_CELL_BYTES, shared::Landing};

use crate::Error;

/// The largest payload, which is one shard.
pub const MAX_PAYLOAD_BYTES: usize = MAX_CELL_BYTES as usize;
/// A call that moves no more than this is small, and takes a connection that large ones do not.
pub const SMALL_PAYLOAD_BYTES: usize = 64 << 10;
/// The largest head that every transport carries. TCP carries more.
pub const MAX_PORTABLE_HEAD_BYTES: usize = 15 << 10;

/// A request as its caller gives it.
#[derive(Clone, Default)]
pub struct Request {
    pub head: Vec<u8>,
    /// The payload is shared, so that the caller can send it again while an abandoned call still has it.
    pub payload: Option<Arc<Buffer>>,
    /// The most payload that the reply may carry.
    pub reply_capacity: usize,
    /// A transport that would copy the reply's payload anyway may put it here instead. The reply then has none.
    pub landing: Option<Arc<Landing>>,
}

impl Request {
    pub(crate) fn check(&self, max_head_bytes: usize) -> Result<(), Error> {
        check_sizes(self.head.len(), max_head_bytes, self.payload_len(), self.reply_capacity)
    }

    pub(crate) fn is_small(&self) -> bool {
        self.payload_len() + self.reply_capacity <= SMALL_PAYLOAD_BYTES
    }

    pub(crate) fn payload_len(&self) -> usize {
        self.payload.as_ref().map_or(0, |payload| payload.len())
    }
}

pub fn check_sizes(head: usize, max_head: usize, payload: usize, reply_capacity: usize) -> Result<(), Error> {
    if head > max_head || payload.max(reply_capacity) > MAX_PAYLOAD_BYTES {
        return Err(Error::Protocol(format!(
            "a message exceeds the limits of {max_head} bytes of head and {MAX_PAYLOAD_BYTES} of payload"
        )));
    }
    Ok(())
}

/// A request as it reaches a handler, or a reply.
#[derive(Default)]
pub struct Message {
    pub head: Vec<u8>,
    pub payload: Option<Buffer>,
}

impl Message {
    pub(crate) fn payload_len(&self) -> usize {
        self.payload.as_ref().map_or(0, |payload| payload.len())
    }
}
