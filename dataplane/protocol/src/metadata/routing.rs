//! Which part of a split volume answers each call.

use super::{Call, Mutation, Query};
use crate::{division::Division, folder::FolderXattr};

impl Division {
    /// The part that must get a query, or `None` if any can answer it for itself.
    pub fn part_of_query(&self, query: &Query) -> Option<u8> {
        Some(match *query {
            Query::GetAttr(folder) | Query::List { directory: folder, .. } if self.is_wide(folder) => {
                return None;
            }
            Query::Lookup { parent, ref name } => self.part_of_name(parent, name),
            Query::GetXattr { ref name, .. } if FolderXattr::of(name).is_some() => 0,
            Query::GetAttr(inode)
            | Query::QuotasOver(inode)
            | Query::ReadLink(inode)
            | Query::List { directory: inode, .. }
            | Query::ListByName { directory: inode, .. }
            | Query::Map { inode, .. }
            | Query::GetXattr { inode, .. }
            | Query::ListXattrs(inode)
            | Query::TestLock { inode, .. }
            | Query::Kept(inode) => self.home(inode),
            Query::Usage | Query::ChangedSince { .. } => return None,
        })
    }

    /// The part that must get a mutation, or `None` if any can take it.
    pub fn part_of_mutation(&self, mutation: &Mutation) -> Option<u8> {
        Some(match *mutation {
            Mutation::Create { parent, ref name, .. }
            | Mutation::Remove { parent, ref name, .. }
            | Mutation::Rename { parent, ref name, .. } => self.part_of_name(parent, name),
            Mutation::CreateNameless { parent: inode, .. }
            | Mutation::Link { inode, .. }
            | Mutation::SetAttr(inode, _)
            | Mutation::Allocate { inode, .. }
            | Mutation::Copy { inode, .. }
            | Mutation::Borrow { inode, .. }
            | Mutation::Own(inode, _)
            | Mutation::SetXattr { inode, .. }
            | Mutation::SetAccessAcl { inode, .. }
            | Mutation::SetLock { inode, .. }
            | Mutation::DropLocks { inode, .. } => self.home(inode),
            Mutation::Commit(ref commit) => self.home(commit.inode),
            Mutation::CommitBundle(ref bundle) => self.home(bundle.members.first()?.inode),
            Mutation::Delegation(_) | Mutation::CountFolders => 0,
            Mutation::Barrier => return None,
        })
    }

    /// The part that must get a call, or `None` if each part takes such calls for itself.
    pub fn part_of(&self, call: &Call) -> Option<u8> {
        match call {
            Call::Query(_, query) | Call::QueryWithGrant { query, .. } => self.part_of_query(query),
            Call::Mutate(_, _, mutation) => self.part_of_mutation(mutation),
            Call::AwaitReaders(_, file) => Some(self.home(file.inode)),
            call => call.is_for_whole_volume().then_some(0),
        }
    }
}
