//! Watching for the owner's recalls, and having the kernel forget what they name.
//!
//! None of this is needed for a right answer: a recall that is not carried out only makes its mutation wait until the
//! term ends. So nothing here waits for a kernel beyond that, which is why two nodes that recall from each other cannot
//! deadlock on their kernels' directory locks.

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::ids::InodeId;
use millrace_protocol::metadata::{Call, Recalls, Response};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{
    Context, Part, Parts, Session,
    cache::{Revoked, StaleName},
};

/// A kernel counts a time from when it takes the answer in, which can be this much later than the answer.
pub(super) const KERNEL_DELAY: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// Whether a kernel had an inode.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InKernel {
    Present,
    Absent,
}

/// A kernel's cache of names and attributes.
#[async_trait]
pub trait KernelNames: Send + Sync {
    /// Has it ask again for an inode's attributes. That takes no lock for which a request could be waiting.
    fn forget_attr(&self, inode: InodeId) -> io::Result<InKernel>;

    /// Has it look the names up again. That waits for the locks of their directories.
    async fn forget_names(&self, names: Vec<StaleName>) -> io::Result<()>;
}

impl Session {
    /// Starts watching for recalls, unless a task already is. The first watch also makes the session a grantee.
    pub(super) fn watch(self: &Arc<Self>, part: &Arc<Part>) {
        if self.wants_grants && !self.has_ended() && part.cache.lock().start_watching() {
            tokio::spawn(self.clone().watch_for_recalls(part.clone()));
        }
    }

    /// Runs while the owner takes the session's term to be running.
    async fn watch_for_recalls(self: Arc<Self>, part: Arc<Part>) {
        loop {
            let (grantee, done) = part.cache.lock().position();
            let watch = Call::Watch { tenure: self.tenure, grantee, done };
            let Ok(recalls) = self.call_part::<Recalls>(&mut Context::default(), &part, watch).await else {
                return part.cache.lock().note_failed_watch();
            };

            let must_report = !recalls.recalls.is_empty();
            let revoked = part.cache.lock().hear(recalls);
            if let Some(kernel) = self.kernel.get() {
                Self::revoke(&part, &**kernel, revoked).await;
            }
            if !must_report && !part.cache.lock().keep_watching() {
                return;
            }
        }
    }

    /// Has the kernel forget attributes that the session's own mutation has outdated.
    pub(super) fn revoke_own(&self, revoked: Revoked) {
        let Some(kernel) = self.kernel.get() else { return };
        for (inode, _) in revoked.attrs {
            let _ = kernel.forget_attr(inode);
        }
    }

    /// Forgets what one of the session's own mutations has changed in other parts than the one that ran it. Those recall
    /// nothing from the writer.
    pub(super) fn forget_elsewhere(&self, parts: &Parts, ran_at: &Part, response: &Response) {
        if !parts.division.is_split() {
            return;
        }
        let mut revoked = Revoked::default();
        let Some(grant) = &response.grant else {
            for part in &parts.all {
                let mut cache = part.cache.lock();
                cache.forget_everything();
                cache.promises.revoke_after_doubt(&mut revoked);
            }
            return self.revoke_own(revoked);
        };
        let inodes = grant
            .withheld
            .iter()
            .filter(|inode| !parts.division.is_wide(**inode))
            .map(|inode| (parts.home(*inode), *inode));
        let folders = grant
            .bindings
            .iter()
            .map(|binding| (parts.of_name(binding.parent, &binding.name), binding.parent));
        for (part, inode) in inodes.chain(folders).filter(|(part, _)| part.index != ran_at.index) {
            part.cache.lock().forget_changed_elsewhere(inode, &mut revoked);
        }
        self.revoke_own(revoked);
    }

    /// Returns once nothing is cached that a mutation in doubt could have changed. A kernel drops a name whose removal was
    /// abandoned, but keeps a name as missing although its creation was.
    pub(super) async fn forget_after_doubt(&self) {
        self.forget_answers();
        let mut revoked = Revoked::default();
        let parts = self.parts();
        let missing_until = parts
            .all
            .iter()
            .filter_map(|part| part.cache.lock().promises.revoke_after_doubt(&mut revoked))
            .max();
        self.revoke_own(revoked);
        if let Some(until) = missing_until {
            sleep_until(until + KERNEL_DELAY).await;
        }
    }

    /// Returns once the kernel has forgotten all of it, or the promises have run out.
    async fn revoke(part: &Part, kernel: &dyn KernelNames, Revoked { attrs, names, names_until }: Revoked) {
        // First, since a kernel drops an inode with its last name.
        for (inode, promised) in attrs {
            // A kernel that does not have the inode may be about to take in the answer that has it.
            while kernel.forget_attr(inode).ok() != Some(InKernel::Present)
                && promised.elapsed() < 2 * KERNEL_DELAY
            {
                sleep(RETRY_INTERVAL).await;
            }
        }

        let Some(until) = names_until else { return };
        let deadline = until + KERNEL_DELAY;
        let could_wait = deadline > Instant::now() + KERNEL_DELAY;
        let directories = names.iter().map(|stale| stale.parent).collect();
        match timeout_at(deadline, kernel.forget_names(names)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                tracing::debug!(%error, "cannot have the kernel forget names");
                sleep_until(deadline).await;
            }
            Err(_) if could_wait => part.cache.lock().promises.become_wary(directories),
            Err(_) => {}
        }
    }
}
