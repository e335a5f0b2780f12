//! Having the kernel drop the pages that other mounts overwrite, and waiting for theirs to drop ours.
//!
//! The kernel is also told when a file grows. That comes after the drop, since the old last page ends in zeros.

use std::{
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use futures::future::{join_all, select_all};
use millrace_core::ranges::Ranges;
use millrace_protocol::{
    error::Error as MetadataError,
    inode::Attr,
    metadata::{Advice, CachedFile, Call, MAX_FOLLOWED, Query, Stale, StaleFile},
};
use tokio::time::timeout;

use crate::{
    error::{Error, Result},
    fs::{Context, FileSystem, state::OpenFile},
    session::{Part, Parts},
};

/// A file whose pages take longer to drop does not hold up the news of others.
const DROP_WAIT: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

impl FileSystem {
    pub(super) fn cached_files(&self) -> Vec<CachedFile> {
        let cached = |file: &Arc<OpenFile>| {
            Some(CachedFile { inode: file.inode, data_version: file.pages.lock().agreed? })
        };
        self.open_files().iter().filter_map(cached).take(MAX_FOLLOWED).collect()
    }

    async fn drop_stale(self: Arc<Self>, stale: StaleFile) -> Result<()> {
        let Some(file) = self.file(stale.inode) else { return Ok(()) };
        let Ok(_turn) = timeout(DROP_WAIT, file.dropping.lock()).await else { return Ok(()) };
        if file.pages.lock().agreed >= Some(stale.data_version) {
            return Ok(());
        }
        // First, so that the reads which refill the pages get the new bytes.
        self.observe(file.session.query(&mut Context::default(), Query::GetAttr(file.inode)).await?);
        self.catch_up(&file, &stale).await
    }

    async fn catch_up(&self, file: &OpenFile, stale: &StaleFile) -> Result<()> {
        // This mount may have truncated the file since.
        let latest_size = || file.reads.lock().size;
        let first_size = {
            let mut pages = file.pages.lock();
            std::mem::take(&mut pages.is_size_untold).then_some(pages.size)
        };
        // An `open` does not give the kernel the size, and the next notification could keep a `stat` from doing so.
        if let Some(size) = first_size {
            self.invalidate(file, &Ranges::default(), size.min(latest_size())).await?;
        }
        let size = stale.size.min(latest_size());
        self.invalidate(file, &stale.ranges, size).await?;
        let size_after = latest_size();
        if size_after < size {
            // The kernel may have heard of the truncation first. Reading the last page again corrects it.
            self.invalidate(file, &std::iter::once(size_after..u64::MAX).collect(), 0).await?;
        }
        let size = size.min(size_after);
        file.kernel_size.fetch_max(size, Ordering::Relaxed);
        let mut pages = file.pages.lock();
        pages.size = size;
        pages.catch_up(stale.data_version);
        Ok(())
    }

    /// Has the kernel drop the file's pages if they are older than these attributes. A mount that has just taken a lock
    /// needs this: the last holder did not wait for it if it was slow to answer.
    pub(in crate::fs) async fn drop_if_stale(&self, file: &OpenFile, attr: &Attr) -> Result<()> {
        if file.pages.lock().agreed.is_some_and(|agreed| agreed < attr.data_version) {
            let Attr { id: inode, data_version, size, .. } = *attr;
            self.catch_up(file, &StaleFile { inode, data_version, size, ranges: Ranges::everything() })
                .await?;
        }
        Ok(())
    }

    /// Tells the kernel that a file has grown, before these attributes go to `stat`.
    ///
    /// If a notification comes before the kernel has taken them in, it passes them to
    /// the caller and keeps its old size, and a mapping of the size that was shown would get SIGBUS.
    pub(in crate::fs) async fn drop_if_grown(&self, attr: &Attr) -> Result<()> {
        let grown = self.file(attr.id).filter(|file| attr.size > file.pages.lock().size);
        let Some(file) = grown else { return Ok(()) };
        // First, so that the reads which refill the pages get the new bytes.
        self.observe(*attr);
        self.drop_if_stale(&file, attr).await
    }

    /// Notes the outcome of a change to the file's bytes.
    pub(in crate::fs) fn note_readers(&self, file: &OpenFile, context: &Context, attr: &Attr) {
        if context.advice == Advice::AwaitReaders {
            file.unheard_version.fetch_max(attr.data_version, Ordering::Relaxed);
        }
    }

    /// Returns once no other mount's kernel has pages from before this mount's commits to the file.
    pub(in crate::fs) async fn await_readers(&self, file: &OpenFile) {
        let data_version = file.unheard_version.load(Ordering::Relaxed);
        if data_version > 0 {
            self.await_readers_of(CachedFile { inode: file.inode, data_version }).await;
            let _ =
                file.unheard_version.compare_exchange(data_version, 0, Ordering::Relaxed, Ordering::Relaxed);
        }
    }

    /// Waits for other kernels to drop their pages from before this version.
    ///
    /// The change is durable whatever comes of this, and a reader that misses it catches up by itself.
    pub(in crate::fs) async fn await_readers_of(&self, file: CachedFile) {
        if self.page_cache.get().is_some() {
            let session = self.session.read().clone();
            let _ =
                session.call::<()>(&mut Context::default(), Call::AwaitReaders(session.tenure, file)).await;
        }
    }
}

/// Waits for one answer from a part's owner, and acts on it. Returns `None` once the part is no longer the mount's.
async fn round(
    fs: &Weak<FileSystem>,
    parts: &Arc<Parts>,
    part: &Part,
    heard: &mut u64,
) -> Option<Result<()>> {
    let (session, mut files) = {
        let fs = fs.upgrade()?;
        if *fs.closed.lock().await {
            return None;
        }
        (fs.session().await, fs.cached_files())
    };
    if session.as_ref().is_ok_and(|session| !Arc::ptr_eq(&session.parts(), parts)) {
        return None;
    }
    files.retain(|file| parts.division.home(file.inode) == part.index);
    let follow = async {
        let session = session?;
        let call = Call::Follow { tenure: session.tenure, heard: *heard, files };
        let Stale { serial, files } = session.call_part(&mut Context::default(), part, call).await?;
        if *heard != 0 && serial != heard.wrapping_add(1) {
            // A new owner takes the next list to be whole, so no more files may be opened under the last one's grants.
            session.forget_answers();
        }
        *heard = serial;
        let Some(fs) = fs.upgrade() else { return Ok(()) };
        fs.follow_answers.fetch_add(1, Ordering::SeqCst);
        let drops = join_all(files.into_iter().map(|stale| tokio::spawn(fs.clone().drop_stale(stale))));
        timeout(DROP_WAIT, drops).await.into_iter().flatten().flatten().collect()
    };
    Some(follow.await)
}

/// Follows other mounts' writes to the files of one part, for as long as that is one of the mount's. It returns false if
/// the volume has gone.
async fn follow_part(fs: &Weak<FileSystem>, parts: &Arc<Parts>, part: &Part) -> bool {
    let mut heard = 0;
    while let Some(outcome) = round(fs, parts, part, &mut heard).await {
        match outcome {
            Ok(()) | Err(Error::Metadata(MetadataError::SessionEnded | MetadataError::Divided(_))) => {}
            Err(Error::Metadata(MetadataError::NoSuchVolume)) => return false,
            Err(error) => {
                tracing::debug!(%error, "cannot follow other mounts' writes");
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        }
    }
    true
}

/// Follows other mounts' writes for as long as the mount lasts.
pub(super) async fn run(weak: Weak<FileSystem>) {
    while let Some(fs) = weak.upgrade() {
        if *fs.closed.lock().await {
            return;
        }
        let parts = fs.session.read().parts();
        drop(fs);
        let mut followers = Vec::new();
        for part in &parts.all {
            followers.push(Box::pin(follow_part(&weak, &parts, part)));
        }
        // They all end for the same reason, and the others may be waiting for owners that have gone.
        if !select_all(followers).await.0 {
            return;
        }
    }
}
