//! Fetching listings ahead of a walk of a tree, so that the owner's work and the kernel's overlap.

use std::{sync::Arc, time::Duration};

use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{Entry, FIRST_COOKIE},
    metadata::{MAX_LISTED_ATTRS, Query},
};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Context, Part, Session};

/// A listing waits this long for one that is on its way, and then asks for itself.
const PATIENCE: Duration = Duration::from_secs(1);

fn first_page(directory: InodeId) -> Query {
    Query::List { directory, after: 0, limit: MAX_LISTED_ATTRS, with_attrs: true }
}

impl Session {
    /// Notes a page that a program has listed, and starts to fetch the directories that it is likely to list next.
    pub fn note_listed(self: &Arc<Self>, directory: InodeId, after: u64, entries: &[Entry]) {
        // The owner does not have the directories that are still in a change log.
        // In a split volume, the next directories are with other parts.
        let parts = self.parts();
        let ([part], false) = (&parts.all[..], self.is_delegated()) else { return };
        let Some(mut cache) = self.usable_cache(part).filter(|cache| cache.asking().is_some()) else {
            return;
        };
        for next in cache.walk.note_page(directory, after, entries) {
            if cache.has_listing(next) || cache.listings_on_their_way.contains_key(&next) {
                continue;
            }
            let arrived = CancellationToken::new();
            cache.listings_on_their_way.insert(next, arrived.clone());
            let session = self.clone();
            let part = part.clone();
            tokio::spawn(async move {
                // A failure is for the directory's own listing to find.
                let _ = session.ask(&mut Context::default(), &part, first_page(next)).await;
                part.cache.lock().listings_on_their_way.remove(&next);
                arrived.cancel();
            });
        }
    }

    /// Waits a while if the query is for a listing that is being fetched ahead.
    pub(super) async fn await_listing(part: &Part, query: &Query) {
        let &Query::List { directory, after: ..FIRST_COOKIE, .. } = query else { return };
        let arrived = part.cache.lock().listings_on_their_way.get(&directory).cloned();
        if let Some(arrived) = arrived {
            let _ = timeout(PATIENCE, arrived.cancelled()).await;
        }
    }
}
