//! Reads and writes.

use bytes::Bytes;
use millrace_client::{
    error::{Error, Result},
    fs::{Context, Placement},
};

use super::Volume;
use crate::{
    kernel::{
        abi,
        abi::IoIn,
        reply::Reply,
        request::{Operation, Request},
    },
    meter::Class,
    pods::Pod,
};

/// The flags that a write is made with. Write-back of mapped pages borrows any handle, whatever its own.
pub fn write_flags(io: &IoIn) -> i32 {
    if io.is_write_back() { 0 } else { io.flags }
}

pub fn uses_page_cache(io: &IoIn) -> bool {
    io.io_flags & abi::IO_LOCK_OWNER == 0
}

/// The kernel cuts such a write into parts, and sends them all at once.
fn is_direct_append(io: &IoIn) -> bool {
    let both = libc::O_APPEND | libc::O_DIRECT;
    write_flags(io) & both == both
}

impl Volume {
    pub(super) async fn read(&self, io: IoIn, pod: &Pod) -> Result<Reply> {
        let parts = if uses_page_cache(&io) {
            self.fs.read_pages(io.handle, io.offset, io.len).await?
        } else {
            self.fs.read(io.handle, io.offset, io.len).await?
        };
        let len = parts.iter().map(Bytes::len).sum();
        pod.meter.moved(Class::Read, len);
        if let Some(throttle) = self.fs.throttle() {
            throttle.refund(io.len - len as u32);
        }
        Ok(Reply::data(parts))
    }

    /// Waits until the parts before this one, if it is part of an append, have their places.
    pub(super) async fn await_turn(&self, request: Request<'_>) -> Result<()> {
        let Operation::Write(io, _) = request.operation else { return Ok(()) };
        if write_flags(&io) & libc::O_DIRECT != 0 {
            self.fs.note_direct(io.handle);
        }
        if !is_direct_append(&io) {
            return Ok(());
        }
        if request.header.unique & abi::RESENT != 0 {
            return Err(Error::Unwritable(
                "an append whose parts lost their order when the client stopped".into(),
            ));
        }
        let is_earlier = |other: Request| {
            other.header.node == request.header.node
                && other.origin() < request.origin()
                && matches!(other.operation, Operation::Write(io, _) if is_direct_append(&io))
        };
        self.server.await_answers(is_earlier).await;
        Ok(())
    }

    /// It waits only before it has any effect.
    pub(super) async fn accept(
        &self,
        context: &mut Context,
        io: IoIn,
        bytes: &[u8],
        pod: &Pod,
    ) -> Result<Reply> {
        let placement = if io.is_write_back() {
            Placement::Mapped(io.offset)
        } else if io.flags & libc::O_APPEND == 0 {
            Placement::At(io.offset)
        } else {
            Placement::End
        };
        context.writer = Some(pod.writer.clone());
        self.fs.write(context, io.handle, placement, bytes).await?;
        context.is_accepted = true;
        if uses_page_cache(&io) && !io.is_write_back() {
            self.fs.note_written_through(io.handle, io.offset, bytes);
        }
        pod.meter.moved(Class::Write, bytes.len());
        Ok(Reply::count(bytes.len()))
    }

    pub(super) async fn write(
        &self,
        context: &mut Context,
        io: IoIn,
        bytes: &[u8],
        pod: &Pod,
    ) -> Result<Reply> {
        let Some(reply) = self.leaving.run_until_cancelled(self.accept(context, io, bytes, pod)).await else {
            return std::future::pending().await;
        };
        let reply = reply?;
        if write_flags(&io) & libc::O_DSYNC != 0 {
            self.fs.sync(io.handle).await?;
        }
        Ok(reply)
    }
}
