//! What the manager's tasks on the archive share, and the renewal of the archive's ownership token.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::Result;
use millrace_client::pool::PoolClient;
use millrace_metadata::{archive::Archive, catalog::Catalog};
use tokio::{sync::Mutex, time::Instant};

use crate::config::Timing;

/// How many requests a task sends to the object store at once.
pub(super) const CONCURRENT_REQUESTS: usize = 8;
const TOKEN_INTERVAL: Duration = Duration::from_mins(5);

/// The manager's work on the archive, for one term of office.
pub(crate) struct Archiver<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) client: &'a Arc<PoolClient>,
    /// The pool's archive, or `None` if it has none.
    pub(super) archive: Option<&'a Archive>,
    pub(super) timing: Timing,
    /// Whether files have been archived since the index was last written.
    pub(super) is_index_stale: AtomicBool,
    /// Locked while one task renews the token, so that another does not fail because of that.
    renewing: Mutex<()>,
}

impl<'a> Archiver<'a> {
    pub fn new(
        catalog: &'a Catalog,
        client: &'a Arc<PoolClient>,
        archive: Option<&'a Archive>,
        timing: Timing,
    ) -> Self {
        Self {
            catalog,
            client,
            archive,
            timing,
            is_index_stale: AtomicBool::new(false),
            renewing: Mutex::new(()),
        }
    }

    /// The archive, if anything may have been put there.
    pub(super) async fn archive_in_use(&self) -> Result<Option<&Archive>> {
        match self.archive {
            Some(archive) if self.catalog.has_archived().await? => Ok(Some(archive)),
            _ => Ok(None),
        }
    }

    /// Replaces the archive's ownership token. It fails if the archive is another pool's, or another copy's.
    pub(super) async fn renew_token(&self, archive: &Archive) -> Result<()> {
        let _alone = self.renewing.lock().await;
        Ok(archive.claim(self.catalog).await?)
    }

    /// Renews the token regularly, so that a copy of the pool that is started later finds one that it does not know.
    pub async fn renew_token_if_due(&self, due: &mut Instant) -> Result<()> {
        if *due <= Instant::now()
            && let Some(archive) = self.archive_in_use().await?
        {
            self.renew_token(archive).await?;
            *due = Instant::now() + TOKEN_INTERVAL;
        }
        Ok(())
    }
}
