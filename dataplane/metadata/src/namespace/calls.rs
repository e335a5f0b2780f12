//! Running one call: choosing its operation, keeping or rolling back its writes, and telling the client what it may
//! cache.

use millrace_core::ids::SessionId;
use millrace_protocol::{
    error::{Error, Result},
    inode::{Entry, MAX_NAME_BYTES},
    metadata::{Advice, CachedFile, Call, Mutation, Query, Reply, Response, Verdict, Written},
};
use tokio::time::Instant;

use super::{Namespace, cache_term, grantable::GrantRequest};
use crate::{keys, records::Totals};

/// What the advice in a response depends on, noted before the call is consumed.
#[derive(Clone, Copy)]
enum Activity {
    Locking(SessionId),
    Mutating(SessionId),
    Other,
}

impl Activity {
    fn of(call: &Call) -> Self {
        match call {
            Call::Mutate(tenure, _, Mutation::SetLock { .. }) => Self::Locking(tenure.session),
            Call::Mutate(tenure, ..) => Self::Mutating(tenure.session),
            _ => Self::Other,
        }
    }
}

impl Namespace {
    /// Runs a call, and adds its writes to the batch. A refusal is in the response: an error here means that the
    /// owner must stop.
    pub async fn call(&mut self, call: Call) -> Result<Response> {
        self.last_call = Instant::now();
        let is_query = matches!(call, Call::Query(..) | Call::QueryWithGrant { .. });
        let grant_request = GrantRequest::of(&call);
        let activity = Activity::of(&call);

        let reply = self.dispatch(call).await;
        self.sessions.excuse(self.last_call.elapsed());
        match reply {
            Err(error @ Error::Unavailable(_)) => {
                // After a read that was only deferred, the owner goes on.
                self.roll_back();
                return Err(error);
            }
            Err(_) => self.roll_back(),
            Ok(_) => {}
        }
        self.holes.keep();
        self.quotas.keep();
        self.store.keep().await?;

        let is_fixed = is_query && self.volume.is_snapshot() && matches!(reply, Ok(_) | Err(Error::Errno(_)));
        let cache_ms = if is_fixed { cache_term::FOR_GOOD_MS } else { 0 };
        let grant = match grant_request {
            Some(request) => self.grant(request, &reply).await?,
            None => None,
        };
        let grant_ms = if grant.is_some() { cache_term::TERM_MS } else { 0 };
        let advice = self.advice(activity, &reply).await?;
        Ok(Response { cache_ms, grant_ms, grant, advice, ..reply.into() })
    }

    async fn advice(&mut self, activity: Activity, reply: &Result<Reply>) -> Result<Advice> {
        if let (Activity::Mutating(session), Ok(Reply::Verdicts(verdicts))) = (activity, reply) {
            let are_behind = verdicts.iter().any(|verdict| {
                let Verdict::Written(attr) = verdict else { return false };
                self.readers
                    .are_behind(session, CachedFile { inode: attr.id, data_version: attr.data_version })
            });
            return Ok(if are_behind { Advice::AwaitReaders } else { Advice::None });
        }
        let Ok(Reply::Attr(attr) | Reply::Copied((_, attr))) = reply else { return Ok(Advice::None) };
        let file = CachedFile { inode: attr.id, data_version: attr.data_version };
        Ok(match activity {
            Activity::Locking(session) if self.expects_write_back(session, attr.id).await? => {
                Advice::WriteBackBeforeUnlock
            }
            Activity::Mutating(session) if self.readers.are_behind(session, file) => Advice::AwaitReaders,
            _ => Advice::None,
        })
    }

    /// Reads the names that these mutations will look up, their inodes, and what is known of their writers' blobs, in
    /// three round trips for all of them.
    pub async fn anticipate(&mut self, calls: &[&Call]) -> Result<()> {
        let entry_key = |call: &&Call| match call {
            Call::Mutate(
                ..,
                Mutation::Create { parent, name, .. }
                | Mutation::Remove { parent, name, .. }
                | Mutation::Rename { parent, name, .. },
            ) if name.len() <= MAX_NAME_BYTES => Some(self.keys.entry(*parent, name)),
            _ => None,
        };
        let mut wanted = Vec::new();
        let mut new_blobs = Vec::new();
        for call in calls {
            if let Call::Mutate(tenure, ticket, mutation) = call {
                wanted.push(self.keys.slot(tenure.session, tenure.writer, ticket.slot));
                let blobs = match mutation {
                    Mutation::Commit(commit) => {
                        wanted.push(self.keys.inode(commit.inode));
                        &commit.blobs[..]
                    }
                    Mutation::CommitBundle(bundle) => &bundle.blobs,
                    _ => &[],
                };
                if let Some(Written { blob, .. }) = blobs.first() {
                    new_blobs.extend([self.keys.blob(blob.id), self.keys.references(blob.id)]);
                }
            }
        }
        let entries: Vec<_> = calls.iter().filter_map(entry_key).collect();
        if wanted.len() + new_blobs.len() / 2 < 4 {
            return Ok(());
        }
        self.store.prefetch_from(&new_blobs).await?;
        self.store.prefetch(entries.clone()).await?;

        for key in &entries {
            // A damaged entry is for its own call to report.
            if let Ok(Some(entry)) = self.store.get::<Entry>(key).await {
                wanted.push(self.keys.inode(entry.inode));
            }
        }
        self.store.prefetch(wanted).await
    }

    /// Whether the call only reads, so that it can run while the batch commits.
    pub async fn can_overtake(&mut self, call: &Call) -> bool {
        let (Call::Query(tenure, query) | Call::QueryWithGrant { tenure, query, .. }) = call else {
            return false;
        };
        if self.delegation.excludes(tenure.session) {
            return false;
        }
        // Sessions are kept in memory too, where a read of an uncommitted change would not show.
        if self.store.is_changing(keys::under(&self.keys.sessions())) {
            return false;
        }
        match query {
            // These may read other parts' keys from the engine.
            Query::GetAttr(inode) => self.store.territory.has_attr(*inode),
            Query::List { with_attrs, .. } => !with_attrs || !self.store.territory.is_split(),
            Query::Lookup { .. } | Query::ReadLink(_) => true,
            // Reading a map finishes the file's pending edit, and so writes.
            Query::Map { inode, .. } => {
                self.store.is_committed(&self.keys.inode(*inode))
                    && self.inode(*inode).await.is_ok_and(|inode| inode.pending.is_empty())
            }
            _ => false,
        }
    }

    async fn dispatch(&mut self, call: Call) -> Result<Reply> {
        Ok(match call {
            Call::Open { client, resume, nonce } => self.open_session(client, resume, nonce).await?.into(),
            Call::Expand { quota_bytes } => {
                let raise = |totals: &mut Totals| {
                    totals.usage.quota_bytes = totals.usage.quota_bytes.map(|old| old.max(quota_bytes))
                };
                self.update_volume_totals(raise).await?;
                self.whole_usage().await?.into()
            }
            Call::SetQuota(_) if !self.volume.spec.is_dataset => {
                return Err(Error::Invalid("only a Dataset's quota can fall".into()));
            }
            Call::SetQuota(quota_bytes) => {
                self.update_totals(|totals| totals.usage.quota_bytes = quota_bytes).await?.usage.into()
            }
            Call::Heartbeat { tenure, released, audience } => {
                self.heartbeat(tenure, released, audience).await?
            }
            Call::CopyVolume(request) => self.copy_volume(request).await?.into(),
            Call::Divide(request) => self.divide(request).await?.into(),
            Call::Demand(tenure, demand) => {
                self.sessions.check(tenure)?;
                let mounts = self.sessions.count();
                self.shares.allot(self.volume.spec.limits, tenure.session.0, demand, mounts).into()
            }
            Call::Touch(tenure, inodes) => {
                self.sessions.check(tenure)?;
                self.touch(&inodes).await?.into()
            }
            Call::Close(tenure) => {
                self.sessions.check(tenure)?;
                self.grants.lock().release(tenure.writer);
                self.end_session(tenure.session).await?.into()
            }
            Call::Watch { .. }
            | Call::AwaitRecall(_)
            | Call::Follow { .. }
            | Call::AwaitReaders(..)
            | Call::Loan(..) => {
                unreachable!("the owner keeps these calls open, and never dispatches them")
            }
            Call::Query(tenure, query) | Call::QueryWithGrant { tenure, query, .. } => {
                self.sessions.check(tenure)?;
                self.query(tenure.session, query).await?
            }
            Call::Mutate(tenure, ticket, mutation) => {
                self.sessions.check(tenure)?;
                self.mutate_once(tenure, ticket, mutation).await?
            }
        })
    }

    async fn query(&mut self, session: SessionId, query: Query) -> Result<Reply> {
        Ok(match query {
            Query::Lookup { parent, name } => self.lookup(parent, &name).await?,
            Query::GetAttr(inode) => self.attr(inode).await?.into(),
            Query::ReadLink(inode) => {
                self.inode(inode).await?.target.ok_or(Error::Errno(libc::EINVAL))?.into()
            }
            Query::List { directory, after, limit, with_attrs } => {
                self.list(directory, after, limit, with_attrs).await?.into()
            }
            Query::ListByName { directory, from, limit, with_attrs } => {
                self.list_by_name(directory, &from, limit, with_attrs).await?.into()
            }
            Query::Map { inode, offset } => {
                self.readers.note_interest(session, inode);
                self.page(inode, offset).await?.into()
            }
            Query::GetXattr { inode, name } => self.get_xattr(inode, &name).await?.into(),
            Query::ListXattrs(inode) => self.list_xattrs(inode).await?.into(),
            Query::TestLock { inode, lock } => self.test_lock(session, inode, lock).await?.into(),
            Query::Kept(inode) => self.sessions.orphans.keeps(session, inode).then_some(inode).into(),
            Query::Usage => self.whole_usage().await?.into(),
            Query::QuotasOver(inode) => self.quotas_over(inode).await?.into(),
            Query::ChangedSince { earlier, taken_s, from } => {
                self.catalog.changed_since(&self.volume, earlier, taken_s, &from).await?.into()
            }
        })
    }
}
