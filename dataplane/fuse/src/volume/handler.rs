//! What every request to a volume goes through: it is traced to its pod, timed, throttled, and its error reported.

use futures::FutureExt;
use millrace_client::{error::Error, fs::Context};
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use super::{VolumeHandler, accounting::Accounting, xattrs::is_stored_xattr};
use crate::{
    kernel::{
        abi::{self, capability},
        handler::{Answered, Handler},
        reply::{Outcome, Reply},
        request::{Operation, Request},
    },
    meter::{Class, IO_ERRORS},
};

impl Handler for VolumeHandler {
    /// With AUTO_INVAL_DATA, a `read` checks the file's attributes, and so never waits for a notification.
    const CAPABILITIES: u64 = capability::AUTO_INVAL_DATA
        | capability::POSIX_LOCKS
        | capability::FLOCK_LOCKS
        | capability::PARALLEL_DIROPS
        | capability::ASYNC_DIO
        | capability::CACHE_SYMLINKS
        | capability::HANDLE_KILLPRIV_V2
        | capability::DO_READDIRPLUS
        | capability::READDIRPLUS_AUTO
        | capability::DIRECT_IO_ALLOW_MMAP
        | capability::EXPORT_SUPPORT
        | capability::POSIX_ACL
        | capability::DONT_MASK
        | capability::SETXATTR_EXT
        | capability::ALLOW_IDMAP;

    fn answer_at_once(&self, request: Request) -> Option<Outcome> {
        use Operation::*;
        match request.operation {
            Write(io, bytes) => self.write_at_once(request, io, bytes),
            GetXattr { name, .. } | SetXattr { name, .. } if !is_stored_xattr(name) => {
                Some(Err(Errno::NOTSUP))
            }
            OpenDirectory => Some(Ok(self.open_directory())),
            // A change to a strict volume's directory is durable before it is answered.
            SyncDirectory if !self.fs.is_relaxed() => Some(Ok(Reply::empty())),
            ReleaseDirectory => Some(Ok(Reply::empty())),
            Unsupported => Some(Err(Errno::NOSYS)),
            _ => None,
        }
    }

    async fn answer(
        &self,
        request: Request<'_>,
        context: &mut Context,
        interrupted: Option<&CancellationToken>,
    ) -> Outcome {
        let Accounting { class, charge } = Accounting::of(request.operation);
        let pod = self.pods.of(request);
        let _timer = class.map(|class| pod.meter.begin(class));

        let work = async {
            self.check_access(request)?;
            self.await_turn(request).await?;
            if let Some(bytes) = charge {
                pod.await_limits(&self.fs, bytes).await;
            }
            match self.perform_in_snapshots(request, &pod).await {
                Some(outcome) => outcome,
                None => self.perform(self.top.translate(request), context, interrupted, &pod).await,
            }
        };
        work.await.map_err(|error| self.note_failure(request, &error))
    }

    fn note_answer(&self, answered: Answered) {
        self.pods.of(answered.request).meter.recorder.note_answer(answered);
    }

    /// After a write that fails, the kernel forgets the pages that it touched, with whatever other processes have put
    /// there through mappings. So one that went through the page cache is accepted even if there is no room for it.
    fn abandon(&self, request: Request, context: &mut Context) -> Outcome {
        let interrupted = Error::from_errno(libc::EINTR);
        let outcome = match request.operation {
            Operation::Write(_, bytes) if context.is_accepted => Ok(Reply::count(bytes.len())),
            Operation::Write(io, bytes) if io.uses_page_cache() && self.fs.check_writable().is_ok() => {
                context.is_urgent = true;
                if self.must_clear_set_id(&io) {
                    let fs = self.fs.clone();
                    tokio::spawn(async move { fs.clear_set_id(io.handle).await });
                }
                let pod = self.pods.of(request);
                self.accept_write(context, io, bytes, &pod).now_or_never().unwrap_or(Err(interrupted))
            }
            _ => Err(interrupted),
        };
        outcome.map_err(|error| self.note_failure(request, &error))
    }
}

impl VolumeHandler {
    /// Accepts a write straight from the reader's buffer, which saves a copy, unless it has to wait.
    fn write_at_once(&self, request: Request, io: abi::IoIn, bytes: &[u8]) -> Option<Outcome> {
        let syncs_or_appends = io.write_flags() & (libc::O_DSYNC | libc::O_APPEND) != 0;
        let is_restricted = self.fs.throttle().is_some() || self.fs.check_writable().is_err();
        if syncs_or_appends || is_restricted || self.must_clear_set_id(&io) {
            return None;
        }

        let pod = self.pods.of(request);
        let timer = pod.meter.begin(Class::Write);
        let mut context = Context::default();
        let write = async {
            self.await_turn(request).await?;
            self.accept_write(&mut context, io, bytes, &pod).await
        };
        let Some(outcome) = write.now_or_never() else {
            timer.discard();
            return None;
        };

        Some(outcome.map_err(|error| self.note_failure(request, &error)))
    }

    /// Logs an I/O error, tells the file system of a failed write, and returns what to tell the kernel.
    fn note_failure(&self, request: Request, error: &Error) -> Errno {
        if error.errno() == libc::EIO {
            let operation = request.operation.kind().name();
            tracing::warn!(operation, %error, "answered with an I/O error");
            IO_ERRORS.with([]).inc();
        }
        if let Operation::Write(io, _) = request.operation {
            self.fs.note_failed_write(Some(io.handle));
        }
        Errno::from_raw_os_error(error.errno())
    }
}
