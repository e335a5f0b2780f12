//! Resuming a mount from its [`journal`](super::journal), after the last process has crashed or handed over.

use std::sync::{Arc, atomic::Ordering};

use tokio::time::Instant;

use super::{FileSystem, journal::Fact, state::Handle};
use crate::error::{Error, Result, Unwritable};

impl FileSystem {
    /// Takes over the handles of the process that had this session before.
    pub(super) fn restore_handles(&self) -> Result<()> {
        let session = self.session.read().clone();
        let facts = self.journal.begin(session.tenure.session, session.incarnation())?;
        if facts
            .iter()
            .any(|fact| matches!(fact, Fact::Incarnation(number) if *number != session.incarnation()))
        {
            session.outdate();
        }

        // The handles come first, since the other facts are about them.
        for fact in &facts {
            if let Fact::Open { handle, inode, writable } = *fact {
                let file = self.acquire_file(inode);
                file.may_be_locked.store(true, Ordering::Relaxed);
                file.has_set_id.store(true, Ordering::Relaxed);
                file.pages.lock().agreed = Some(0);
                let restored =
                    Handle { checked_until: Some(Instant::now()).into(), ..Handle::new(file, writable) };
                self.table.lock().handles.insert(handle, Arc::new(restored));
            }
        }

        let lost = Error::Unwritable(Unwritable::LostInCrash);
        for fact in facts {
            match fact {
                Fact::Failed(id) => {
                    if let Ok(handle) = self.handle(id) {
                        let _ = handle.failure.set(lost.clone());
                    }
                }
                Fact::Unsynced(inode) => {
                    tracing::warn!(%inode, "unsynced writes were lost; the file's writers will be told");
                    if self.file(inode).is_none_or(|file| self.fail_writers(&file, &lost)) {
                        self.journal.forget(fact);
                    }
                }
                Fact::Direct(id) => self.note_direct(id),
                Fact::Cached { inode, data_version } => {
                    if let Some(file) = self.file(inode) {
                        file.pages.lock().catch_up(data_version);
                    }
                    self.journal.forget(fact);
                }
                Fact::Session(_) | Fact::Open { .. } | Fact::Incarnation(_) => {}
            }
        }
        Ok(())
    }
}
