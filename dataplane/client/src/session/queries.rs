//! Answering queries: from the session's cache if it can, and otherwise by asking the owner.

use std::sync::Arc;

use millrace_admin::backoff::DrainWait;
use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::{Error as MetadataError, Result as MetadataResult},
    inode::Attr,
    metadata::{Call, DirectoryName, Listing, MAX_LISTED_ATTRS, MAX_LISTED_NAMES, Query, Reply},
};
use millrace_telemetry::metrics::Counter;
use parking_lot::MutexGuard;
use tokio::time::Instant;

use super::{
    Context, Part, Parts, Session,
    cache::{Asking, Cache},
};
use crate::error::{Error, Result};

static REUSED: Counter<0> =
    Counter::new("client_leased_answers", "Queries answered under a cache grant, with no request", []);

/// How often a lookup is made again, if its file has gone before its attributes are read.
const LOOKUP_ATTEMPTS: usize = 8;

impl Session {
    /// The cache, unless it could be out of date: a mutation that is in doubt may have changed anything.
    pub(super) fn usable_cache<'a>(&self, part: &'a Part) -> Option<MutexGuard<'a, Cache>> {
        (!self.has_ended() && !self.slots.has_doubts()).then(|| part.cache.lock())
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
        loop {
            let parts = self.parts();
            let reply = match query {
                Query::Lookup { parent, ref name } if parts.division.is_split() => {
                    Box::pin(self.look_up_across(context, &parts, DirectoryName { parent, name })).await?
                }
                Query::List { directory, after, limit, with_attrs } if parts.division.is_wide(directory) => {
                    Box::pin(self.list_across(context, &parts, directory, after, limit, with_attrs)).await?
                }
                _ => {
                    self.query_part(context, parts.get(parts.division.part_of_query(&query)), query.clone())
                        .await?
                }
            };
            if !matches!(reply, Err(MetadataError::Divided(_))) {
                return Ok(reply?);
            }
        }
    }

    async fn query_part(
        self: &Arc<Self>,
        context: &mut Context,
        part: &Arc<Part>,
        query: Query,
    ) -> Result<MetadataResult<Reply>> {
        match query {
            Query::Lookup { .. } | Query::GetAttr(_) | Query::Map { .. } | Query::List { .. } => {
                self.reuse_or_ask(context, part, query).await
            }
            _ => Ok(self.send(context, part, Call::Query(self.tenure, query)).await?.reply),
        }
    }

    /// Looks up a name whose inode may be with another part.
    async fn look_up_across(
        self: &Arc<Self>,
        context: &mut Context,
        parts: &Parts,
        at: DirectoryName<'_>,
    ) -> Result<MetadataResult<Reply>> {
        let part = parts.of_name(at.parent, at.name);
        for _ in 0..LOOKUP_ATTEMPTS {
            let known = self.usable_cache(part).and_then(|cache| cache.child(at.parent, at.name));
            let child = match known {
                Some(child) => child,
                None => match self
                    .reuse_or_ask(
                        context,
                        part,
                        Query::Lookup { parent: at.parent, name: at.name.to_vec().into() },
                    )
                    .await?
                {
                    Ok(Reply::Child(child)) => child,
                    whole => return Ok(whole),
                },
            };
            let query = Query::GetAttr(child.inode);
            match self.reuse_or_ask(context, parts.get(parts.division.part_of_query(&query)), query).await? {
                Err(MetadataError::Errno(libc::ESTALE)) => {}
                Ok(Reply::Attr(attr)) if attr.links == 0 => {}
                found => return Ok(found),
            }
            // The session's own removal may have been committed, and not yet answered.
            part.cache.lock().forget_changed_elsewhere(at.parent, &mut Default::default());
        }
        Ok(Err(MetadataError::Errno(libc::ESTALE)))
    }

    /// Lists a wide folder. Each part has a range of its cookies.
    async fn list_across(
        self: &Arc<Self>,
        context: &mut Context,
        parts: &Parts,
        directory: InodeId,
        mut after: u64,
        limit: u32,
        with_attrs: bool,
    ) -> Result<MetadataResult<Reply>> {
        let limit = limit.min(if with_attrs { MAX_LISTED_ATTRS } else { MAX_LISTED_NAMES }) as usize;
        let mut page = Listing { parent: directory, entries: Vec::new(), attrs: Vec::new() };
        for part in &parts.all[parts.division.part_of_cookie(after).into()..] {
            let limit = (limit - page.entries.len()) as u32;
            let listing =
                match self.ask(context, part, Query::List { directory, after, limit, with_attrs }).await? {
                    Ok(Reply::Listing(listing)) => listing,
                    refused => return Ok(refused),
                };
            let is_full = listing.entries.len() == limit as usize;
            page.parent = listing.parent;
            page.entries.extend(listing.entries);
            page.attrs.extend(listing.attrs);
            if is_full {
                break;
            }
            after = 0;
        }
        Ok(Ok(page.into()))
    }

    fn reuse(&self, context: &mut Context, part: &Part, query: &Query) -> Option<MetadataResult<Reply>> {
        let mut cache = self.usable_cache(part)?;
        let reply = cache.answer(query)?;
        context.cache_until = Some(cache.fixed_until);
        REUSED.with([]).inc();
        Some(reply)
    }

    async fn reuse_or_ask(
        self: &Arc<Self>,
        context: &mut Context,
        part: &Arc<Part>,
        query: Query,
    ) -> Result<MetadataResult<Reply>> {
        Self::await_listing(part, &query).await;
        if let Some(reply) = self.reuse(context, part, &query) {
            return Ok(reply);
        }
        let prefetch = self.usable_cache(part).and_then(|mut cache| cache.prefetch_for(&query));
        if let Some(listing) = prefetch {
            // A refusal may be about another file of the directory.
            let _ = self.ask(context, part, listing).await?;
            if let Some(reply) = self.reuse(context, part, &query) {
                return Ok(reply);
            }
        }

        let widened = part.cache.lock().widen(query.clone());
        let mut reply = self.ask(context, part, widened).await?;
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
        part: &Arc<Part>,
        query: Query,
    ) -> Result<MetadataResult<Reply>> {
        let sent = part.cache.lock().sending();
        let asking = part.cache.lock().asking();
        let with_maps = asking.as_ref().is_some_and(|asking| asking.with_maps);
        let call = match asking {
            Some(Asking { grantee, with_maps }) => {
                Call::QueryWithGrant { tenure: self.tenure, grantee, query: query.clone(), with_maps }
            }
            None => Call::Query(self.tenure, query.clone()),
        };
        let response = self.send(context, part, call).await?;
        part.cache.lock().learn(sent, &query, with_maps, &response);
        self.watch(part);
        Ok(response.reply)
    }

    /// A file's attributes, if they are under a cache grant.
    pub(super) fn granted_attr(&self, inode: InodeId) -> Option<Attr> {
        self.usable_cache(self.parts().home(inode))?.attr(inode)
    }

    /// Until when the kernel may keep these attributes. It is made to forget them if they are recalled before then.
    pub fn promise_attr(&self, attr: &Attr) -> Option<Instant> {
        self.kernel.get()?;
        self.usable_cache(self.parts().home(attr.id))?.promise_attr(attr)
    }

    /// Must be called before the owner is told that these nameless files are not open.
    pub fn forget_nameless(&self, inodes: &[InodeId]) {
        for part in &self.parts().all {
            part.cache.lock().forget_nameless(inodes);
        }
    }

    /// Has every query go to the owner once more.
    pub fn forget_answers(&self) {
        for part in &self.parts().all {
            part.cache.lock().forget_everything();
        }
    }

    /// Frees the parts of the cache that are no longer of use.
    pub fn tidy_cache(&self) {
        for part in &self.parts().all {
            part.cache.lock().tidy();
        }
    }
}
