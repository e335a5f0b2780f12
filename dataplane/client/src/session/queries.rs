//! Answering queries: from the session's cache if it can, and otherwise by asking the owner.

use std::sync::Arc;

use millrace_admin::backoff::DrainWait;
use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::{Error as MetadataError, Result as MetadataResult},
    inode::Attr,
    metadata::{Call, DirectoryName, Query, Reply},
};
use millrace_telemetry::metrics::Counter;
use parking_lot::MutexGuard;
use tokio::time::Instant;

use super::{
    Context, Session,
    cache::{Asking, Cache},
};
use crate::error::{Error, Result};

static REUSED: Counter<0> =
    Counter::new("client_leased_answers", "Queries answered under a cache grant, with no request", []);

/// Keeps a kernel from being promised either of a rename's names, until it is dropped.
pub struct Renaming<'a> {
    session: &'a Session,
    names: [DirectoryName<'a>; 2],
}

impl Drop for Renaming<'_> {
    fn drop(&mut self) {
        let mut cache = self.session.cache.lock();
        for DirectoryName { parent, name } in self.names {
            cache.promises.end_rename(parent, name);
        }
    }
}

impl Session {
    /// The cache, unless it could be out of date: a mutation that is in doubt may have changed anything.
    pub(super) fn usable_cache(&self) -> Option<MutexGuard<'_, Cache>> {
        (!self.has_ended() && !self.slots.has_doubts()).then(|| self.cache.lock())
    }

    /// Answers a query. If its file is locally owned, it waits for the local-tier drain.
    pub async fn query<T: TryFrom<Reply, Error = MetadataError>>(
        self: &Arc<Self>,
        context: &mut Context,
        query: Query,
    ) -> Result<T> {
        let mut drain = DrainWait::new(self.pool.metadata.io_timeout);
        loop {
            let refusal = match self.query_now(context, query.clone()).await {
                Err(Error::Metadata(refusal @ MetadataError::LocallyOwned { .. })) => refusal,
                outcome => return outcome,
            };
            if !drain.after(Some(&refusal)).await {
                return Err(refusal.into());
            }
        }
    }

    /// Answers a query, under a cache grant if there is one. It fails at once for a file that is locally owned.
    pub async fn query_now<T: TryFrom<Reply, Error = MetadataError>>(
        self: &Arc<Self>,
        context: &mut Context,
        query: Query,
    ) -> Result<T> {
        let reply = match &self.relaxed {
            Some(relaxed) => Box::pin(self.query_relaxed(relaxed, context, query)).await?,
            None => self.query_owner(context, query).await?,
        };
        Ok(reply.try_into()?)
    }

    /// Answers a query as the owner would, who knows nothing of what is still in a change log.
    pub(super) async fn query_owner(self: &Arc<Self>, context: &mut Context, query: Query) -> Result<Reply> {
        let reply = match query {
            Query::Lookup { .. } | Query::GetAttr(_) | Query::Map { .. } | Query::List { .. } => {
                self.reuse_or_ask(context, query).await?
            }
            _ => self.send(context, Call::Query(self.tenure, query)).await?.reply,
        };
        Ok(reply?)
    }

    fn reuse(&self, context: &mut Context, query: &Query) -> Option<MetadataResult<Reply>> {
        let mut cache = self.usable_cache()?;
        let reply = cache.answer(query)?;
        context.cache_until = Some(cache.fixed_until);
        REUSED.with([]).inc();
        Some(reply)
    }

    async fn reuse_or_ask(
        self: &Arc<Self>,
        context: &mut Context,
        query: Query,
    ) -> Result<MetadataResult<Reply>> {
        self.await_listing(&query).await;
        if let Some(reply) = self.reuse(context, &query) {
            return Ok(reply);
        }
        let prefetch = self.usable_cache().and_then(|mut cache| cache.prefetch_for(&query));
        if let Some(listing) = prefetch {
            // A refusal may be about another file of the directory.
            let _ = self.ask(context, listing).await?;
            if let Some(reply) = self.reuse(context, &query) {
                return Ok(reply);
            }
        }

        let widened = self.cache.lock().widen(query.clone());
        let mut reply = self.ask(context, widened).await?;
        if let (Query::List { limit, .. }, Ok(Reply::Listing(listing))) = (query, &mut reply) {
            listing.entries.truncate(limit as usize);
            listing.attrs.truncate(limit as usize);
        }
        Ok(reply)
    }

    /// Asks the owner, and keeps what it grants.
    pub(super) async fn ask(
        self: &Arc<Self>,
        context: &mut Context,
        query: Query,
    ) -> Result<MetadataResult<Reply>> {
        let sent = self.cache.lock().sending();
        let asking = self.cache.lock().asking();
        let with_maps = asking.as_ref().is_some_and(|asking| asking.with_maps);
        let call = match asking {
            Some(Asking { grantee, with_maps }) => {
                Call::QueryWithGrant { tenure: self.tenure, grantee, query: query.clone(), with_maps }
            }
            None => Call::Query(self.tenure, query.clone()),
        };
        let response = self.send(context, call).await?;
        self.cache.lock().learn(sent, &query, with_maps, &response);
        self.watch();
        Ok(response.reply)
    }

    /// A file's attributes, if they are under a cache grant.
    pub(super) fn granted_attr(&self, inode: InodeId) -> Option<Attr> {
        self.usable_cache()?.attr(inode)
    }

    /// Until when the kernel may keep these attributes. It is made to forget them if they are recalled before then.
    pub fn promise_attr(&self, attr: &Attr) -> Option<Instant> {
        self.kernel.get().and(self.usable_cache())?.promise_attr(attr)
    }

    /// Until when the kernel may keep a name as leading to `found`, or as missing.
    pub fn promise_name(&self, at: DirectoryName<'_>, found: Option<InodeId>) -> Option<Instant> {
        self.kernel.get().and(self.usable_cache())?.promise_name(at.parent, at.name, found)
    }

    /// Must be called before a rename is sent, and the result kept until it is answered.
    pub fn begin_rename<'a>(&'a self, from: DirectoryName<'a>, to: DirectoryName<'a>) -> Renaming<'a> {
        let names = [from, to];
        self.cache.lock().promises.begin_rename(names);
        Renaming { session: self, names }
    }

    /// Must be called before the owner is told that these nameless files are not open.
    pub fn forget_nameless(&self, inodes: &[InodeId]) {
        self.cache.lock().forget_nameless(inodes);
    }

    /// Has every query go to the owner once more.
    pub fn forget_answers(&self) {
        self.cache.lock().forget_everything();
    }

    /// Frees the parts of the cache that are no longer of use.
    pub fn tidy_cache(&self) {
        self.cache.lock().tidy();
    }
}
