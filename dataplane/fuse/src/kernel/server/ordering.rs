//! Waiting for requests that the kernel made earlier.
//!
//! Such a request can be in any of four places, and each needs its own kind of wait:
//!
//! 1. The kernel keeps it back, because too many background requests are out. Counting shows when none can be.
//! 2. It is in the kernel's queue. An *echo* is a message that the kernel is made to add to the end of that queue.
//! 3. A reader has it in hand. The reader's turn shows when it has been passed on.
//! 4. It is in progress, until it is answered.

use std::{io, sync::atomic::Ordering, time::Duration};

use rustix::io::Errno;
use tokio::sync::oneshot;

use super::{MAX_BACKGROUND, Server};
use crate::kernel::{abi, reply::Reply, request::Request};

const RECOUNT_AFTER: Duration = Duration::from_millis(1);

impl Server {
    /// Returns once the requests that match, of those that the kernel has handed out so far, are answered.
    pub async fn await_answers(&self, matches: impl Fn(Request) -> bool) {
        self.await_readers().await;
        for origin in self.origins_in_progress(matches) {
            loop {
                let answered = self.answered.notified();
                if !self.in_progress.lock().contains_key(&origin) {
                    break;
                }
                answered.await;
            }
        }
    }

    /// Returns once the write-backs of a file that the kernel has begun so far are answered.
    ///
    /// While [`MAX_BACKGROUND`] requests are out, the kernel keeps further write-backs in a queue that an echo passes
    /// by. That queue is empty if fewer were out, or if it has had many chances to send one and has not.
    pub async fn await_write_backs(&self, inode: u64) -> io::Result<()> {
        let limit = u64::from(MAX_BACKGROUND);
        let read_at_start = self.background.read.load(Ordering::SeqCst);
        loop {
            let read_before = self.background.read.load(Ordering::SeqCst);
            // Each reader may have one in hand that is in neither count.
            let out_before = (self.origins_in_progress(|request| request.may_be_background()).len()
                + self.readers.len()) as u64;
            self.await_queue(inode).await?;
            let read_after = self.background.read.load(Ordering::SeqCst);

            let most_out = out_before + (read_after - read_before);
            let last_write_back = self.background.before_last_write_back.load(Ordering::SeqCst);
            let chances = read_after.saturating_sub(last_write_back.max(read_at_start));
            if most_out < limit || chances > 2 * limit {
                break;
            }
            tokio::time::sleep(RECOUNT_AFTER).await;
        }

        self.await_answers(|request| request.header.inode == inode && request.is_write_back()).await;
        Ok(())
    }

    /// Counts a request that has just been read.
    pub(super) fn count_background(&self, request: Request) {
        if request.may_be_background() {
            let earlier = self.background.read.fetch_add(1, Ordering::SeqCst);
            if request.is_write_back() {
                self.background.before_last_write_back.fetch_max(earlier, Ordering::SeqCst);
            }
        }
    }

    pub(super) fn note_echo(&self, unique: u64) {
        self.echoes.lock().remove(&unique);
    }

    /// Returns once all that the kernel has queued so far has been read and passed on. The kernel is asked for no bytes
    /// of the regular file `inode`, and its answer is the echo.
    async fn await_queue(&self, inode: u64) -> io::Result<()> {
        let unique = fastrand::u64(2..abi::RESENT) & !1;
        let (sender, echo) = oneshot::channel();
        self.echoes.lock().insert(unique, sender);

        let retrieve = Reply::of(&abi::RetrieveOut { unique, inode, ..Default::default() });
        if let Err(error) = retrieve.notify(&self.device, abi::NOTIFY_RETRIEVE) {
            self.echoes.lock().remove(&unique);
            return match error {
                // The kernel has forgotten the file, or the whole mount.
                Errno::NOENT | Errno::NODEV => Ok(()),
                _ => Err(error.into()),
            };
        }

        self.ended.run_until_cancelled(echo).await;
        self.await_readers().await;
        Ok(())
    }

    async fn await_readers(&self) {
        for reader in &self.readers {
            reader.catch_up().await;
        }
    }

    /// The origins of the requests in progress that match.
    fn origins_in_progress(&self, matches: impl Fn(Request) -> bool) -> Vec<u64> {
        let in_progress = self.in_progress.lock();
        let requests = in_progress.values().filter_map(|request| Request::parse(&request.message));
        requests.filter(|request| matches(*request)).map(|request| request.origin()).collect()
    }
}
