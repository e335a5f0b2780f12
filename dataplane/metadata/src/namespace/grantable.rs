//! Which inodes an answer rests on, and so which cache grants go with it.

use millrace_core::ids::{InodeId, WriterId};
use millrace_protocol::{
    error::{Error, Result},
    inode::Attr,
    metadata::{Binding, Call, Grant, GranteeId, Mutation, Page, Query, Reply, WholeMap},
};

use super::Namespace;

/// What the mutation in hand has changed, for its client's cache.
#[derive(Default)]
pub(super) struct Effects {
    pub inodes: Vec<InodeId>,
    pub bindings: Vec<Binding>,
}

/// What a grant depends on, noted before the call is consumed.
pub(super) enum GrantRequest {
    Query { writer: WriterId, grantee: GranteeId, inode: InodeId, with_maps: bool },
    Mutation { writer: WriterId, is_rename: bool },
}

impl GrantRequest {
    pub(super) fn of(call: &Call) -> Option<Self> {
        match *call {
            Call::QueryWithGrant { tenure, grantee, ref query, with_maps } => {
                let (&Query::Lookup { parent: inode, .. }
                | &Query::GetAttr(inode)
                | &Query::Map { inode, .. }
                | &Query::List { directory: inode, .. }) = query
                else {
                    return None;
                };
                Some(Self::Query { writer: tenure.writer, grantee, inode, with_maps })
            }
            Call::Mutate(tenure, _, ref mutation) => Some(Self::Mutation {
                writer: tenure.writer,
                is_rename: matches!(mutation, Mutation::Rename { .. } | Mutation::Delegation(_)),
            }),
            _ => None,
        }
    }
}

impl Namespace {
    /// The grant that goes with a reply, if the caller is a grantee.
    pub(super) async fn grant(
        &mut self,
        request: GrantRequest,
        reply: &Result<Reply>,
    ) -> Result<Option<Grant>> {
        match request {
            GrantRequest::Query { writer, grantee, inode, with_maps } => {
                if self.grants.lock().grantee(writer) != Some(grantee) {
                    return Ok(None);
                }
                self.grant_answer(writer, inode, with_maps, reply).await
            }
            // A repeat has a stored result and no effects. Its client then cannot tell what to keep, and keeps nothing.
            GrantRequest::Mutation { writer, is_rename } => match self.effects.take() {
                Some(effects) => self.grant_effects(writer, effects, is_rename).await,
                None => Ok(None),
            },
        }
    }

    /// Grants the inode that was asked about, and those that were found.
    async fn grant_answer(
        &mut self,
        writer: WriterId,
        asked: InodeId,
        with_maps: bool,
        reply: &Result<Reply>,
    ) -> Result<Option<Grant>> {
        let found = match reply {
            Ok(Reply::Attr(attr) | Reply::Page(Page { attr, .. })) => std::slice::from_ref(attr),
            Ok(Reply::Listing(listing)) => &listing.attrs,
            Ok(Reply::Child(_)) | Err(Error::Errno(libc::ENOENT)) => &[],
            _ => return Ok(None),
        };
        let Some(mut grant) = self.grants.lock().renew(writer) else { return Ok(None) };
        if found.iter().all(|attr| attr.id != asked) && !self.grants.lock().grant(writer, asked) {
            grant.withheld.push(asked);
        }

        let mut granted = Vec::new();
        for attr in found {
            if self.store.territory.has_attr(attr.id)
                && self.is_steady(attr).await?
                && self.grants.lock().grant(writer, attr.id)
            {
                granted.push(*attr);
            } else {
                grant.withheld.push(attr.id);
            }
        }
        if with_maps {
            let whole = |Page { attr, extents, blobs, .. }| WholeMap { inode: attr.id, extents, blobs };
            grant.maps = self.small_pages(&granted).await?.into_iter().map(whole).collect();
        }
        Ok(Some(grant))
    }

    /// Tells a client what its mutation has changed, and grants it those inodes.
    async fn grant_effects(
        &mut self,
        writer: WriterId,
        Effects { mut inodes, bindings }: Effects,
        is_rename: bool,
    ) -> Result<Option<Grant>> {
        let Some(mut grant) = self.grants.lock().renew(writer) else { return Ok(None) };
        inodes.sort();
        inodes.dedup();
        for id in inodes {
            if self.store.territory.has_attr(id)
                && let Some(inode) = self.find_inode(id).await?
                && self.is_steady(&inode.attr).await?
                && self.grants.lock().grant(writer, id)
            {
                grant.changed.push(inode.attr);
            } else {
                grant.withheld.push(id);
            }
        }
        if is_rename {
            self.grants.lock().note_rename(writer, &bindings, &grant.withheld);
        }
        grant.bindings = bindings;
        Ok(Some(grant))
    }

    /// Whether only a mutation can change an inode. Housekeeping empties orphans and finishes edits, and recalls nothing.
    async fn is_steady(&mut self, attr: &Attr) -> Result<bool> {
        if attr.links == 0 {
            return Ok(false);
        }
        Ok(!self.has_unfinished || !attr.is_file() || self.inode(attr.id).await?.pending.is_empty())
    }
}
