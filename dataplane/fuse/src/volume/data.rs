//! Operations on an open file's contents.

use bytes::Bytes;
use millrace_client::{
    error::{Error, Result},
    fs::{Context, HandleOffset, Placement},
};
use millrace_protocol::metadata::Allocation;

use super::VolumeHandler;
use crate::{
    kernel::{
        abi,
        abi::IoIn,
        reply::Reply,
        request::{Operation, Request},
    },
    pods::Pod,
};

/// The most that one request copies, since the reply's count has 32 bits.
const MAX_COPY_BYTES: u64 = 1 << 30;

/// Whether a write is an append with O_DIRECT. The kernel cuts such a write into parts, and sends them all at once.
fn is_direct_append(io: &IoIn) -> bool {
    let both = libc::O_APPEND | libc::O_DIRECT;
    io.write_flags() & both == both
}

impl VolumeHandler {
    pub(super) async fn read(&self, io: IoIn, pod: &Pod) -> Result<Reply> {
        let parts = if io.uses_page_cache() {
            self.fs.read_pages(io.handle, io.offset, io.len).await?
        } else if io.flags & libc::O_DIRECT == 0 {
            // It was not the program that chose to pass the page cache by.
            self.fs.read_and_keep(io.handle, io.offset, io.len).await?
        } else {
            self.fs.read(io.handle, io.offset, io.len).await?
        };

        let len = parts.iter().map(Bytes::len).sum();
        pod.meter.count_read(len);
        if let Some(throttle) = self.fs.throttle() {
            // The read was charged for all that it asked for.
            throttle.refund(io.len - len as u32);
        }
        Ok(Reply::data(parts))
    }

    /// If the request is part of a direct append, waits until the earlier parts have their offsets. It also tells the file
    /// system of any direct write, since O_DIRECT can be set after the open.
    pub(super) async fn await_turn(&self, request: Request<'_>) -> Result<()> {
        let Operation::Write(io, _) = request.operation else { return Ok(()) };
        if io.write_flags() & libc::O_DIRECT != 0 {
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
            other.header.inode == request.header.inode
                && other.origin() < request.origin()
                && matches!(other.operation, Operation::Write(io, _) if is_direct_append(&io))
        };
        self.server.await_answers(is_earlier).await;
        Ok(())
    }

    /// Gives a write to the file system. It waits only before it has any effect, so it can be dropped and tried again.
    pub(super) async fn accept_write(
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

        context.writer = Some(pod.mount_name.clone());
        self.fs.write(context, io.handle, placement, bytes).await?;
        context.is_accepted = true;

        if io.uses_page_cache() && !io.is_write_back() {
            self.fs.note_written_through(io.handle, io.offset, bytes);
        }
        pod.meter.count_written(bytes.len());
        Ok(Reply::count(bytes.len()))
    }

    pub(super) async fn write(
        &self,
        context: &mut Context,
        io: IoIn,
        bytes: &[u8],
        pod: &Pod,
    ) -> Result<Reply> {
        if self.must_clear_set_id(&io) {
            self.fs.clear_set_id(io.handle).await?;
        }

        let accepting = self.accept_write(context, io, bytes, pod);
        let Some(reply) = self.leaving.run_until_cancelled(accepting).await else {
            // The request stays unanswered, and so goes to the successor.
            return std::future::pending().await;
        };
        let reply = reply?;

        if io.write_flags() & libc::O_DSYNC != 0 {
            self.fs.sync(io.handle).await?;
        }
        Ok(reply)
    }

    pub(super) async fn allocate(&self, context: &mut Context, asked: abi::FallocateIn) -> Result<()> {
        let punching = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE;
        if asked.mode & !(punching | libc::FALLOC_FL_KEEP_SIZE) != 0 {
            return Err(Error::from_errno(libc::ENOTSUP));
        }

        let punch = asked.mode & punching != 0;
        let keep_size = asked.mode & libc::FALLOC_FL_KEEP_SIZE != 0;
        self.fs
            .allocate(
                context,
                asked.handle,
                Allocation { offset: asked.offset, len: asked.len, punch, keep_size },
            )
            .await
    }

    /// Finds the next data or hole. The kernel handles the other kinds of seek itself.
    pub(super) async fn seek(&self, asked: abi::SeekIn) -> Result<Reply> {
        let wants_data = asked.whence == libc::SEEK_DATA;
        Ok(Reply::of(&self.fs.seek(asked.handle, asked.offset, wants_data).await?))
    }

    pub(super) async fn copy(&self, context: &mut Context, asked: abi::CopyIn) -> Result<Reply> {
        let source = HandleOffset { handle: asked.source_handle, offset: asked.source_offset };
        let destination = HandleOffset { handle: asked.handle, offset: asked.offset };
        let copied = self.fs.copy(context, source, destination, asked.len.min(MAX_COPY_BYTES)).await?;
        Ok(Reply::count(copied as usize))
    }
}
