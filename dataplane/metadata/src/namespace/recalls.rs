//! Which inodes and names a mutation changes, and so which cache grants must be recalled before it runs.

use std::collections::BTreeMap;

use millrace_core::ids::WriterId;
use millrace_protocol::{
    error::{Error, Result},
    inode::Name,
    metadata::{Change, DirectoryName, GranteeId, Mutation, Response, Stamp, Tenure},
};
use tokio::sync::oneshot;

use super::Namespace;

fn name_change(DirectoryName { parent, name }: DirectoryName<'_>) -> Change {
    Change { inode: parent, name: Some(Name::from(name)) }
}

impl Namespace {
    pub fn watch(
        &mut self,
        tenure: Tenure,
        grantee: GranteeId,
        done: Stamp,
        caller: oneshot::Sender<Response>,
    ) {
        match self.sessions.check(tenure) {
            Ok(()) => self.grants.lock().watch(tenure, grantee, done, caller),
            Err(error) => {
                let _ = caller.send(Err(error).into());
            }
        }
    }

    /// What a mutation would change, by the part that gives the grants on it. It is empty for a mutation that will be
    /// refused: a kernel that forgets a folder's name also unmounts what is mounted beneath it, so nothing may be
    /// recalled for a change that will not happen.
    pub async fn changes_by_part(
        &mut self,
        tenure: Tenure,
        mutation: &Mutation,
    ) -> Result<BTreeMap<u8, Vec<Change>>> {
        let mut parts: BTreeMap<u8, Vec<Change>> = BTreeMap::new();
        if self.sessions.check(tenure).is_err() {
            return Ok(parts);
        }
        let changes = match self.changes(mutation).await {
            Err(error @ Error::Unavailable(_)) => return Err(error),
            changes => changes.unwrap_or_default(),
        };
        let division = &self.store.territory.division;
        for change in changes {
            let part = match &change.name {
                Some(name) => division.part_of_name(change.inode, name),
                None => division.home(change.inode),
            };
            parts.entry(part).or_default().push(change);
        }
        Ok(parts)
    }

    /// Recalls the cache grants that stand in the way of changes to this part, and returns whether they can go ahead now.
    pub fn make_way(&mut self, writer: WriterId, changes: &[Change]) -> bool {
        let mut grants = self.grants.lock();
        for change in changes.iter().filter(|change| change.name.is_none()) {
            for session in grants.other_sessions(writer, change.inode) {
                self.readers.note_interest(session, change.inode);
            }
        }
        grants.recall(writer, changes)
    }

    /// What a mutation would change. It fails only if the mutation would.
    async fn changes(&mut self, mutation: &Mutation) -> Result<Vec<Change>> {
        Ok(match *mutation {
            Mutation::Create { parent, ref name, .. } => {
                let at = DirectoryName { parent, name };
                self.check_absent(at).await?;
                vec![name_change(at)]
            }
            Mutation::Link { inode, parent, ref name } => {
                let at = DirectoryName { parent, name };
                self.check_absent(at).await?;
                vec![name_change(at), inode.into()]
            }
            Mutation::Remove { parent, ref name, directory } => {
                let at = DirectoryName { parent, name };
                vec![name_change(at), self.removable(at, directory).await?.attr.id.into()]
            }
            Mutation::Rename { parent, ref name, new_parent, ref new_name, mode } => {
                let from = DirectoryName { parent, name };
                let to = DirectoryName { parent: new_parent, name: new_name };
                let Some(renaming) = self.check_rename(from, to, mode).await? else { return Ok(Vec::new()) };
                let mut changes = vec![name_change(from), name_change(to), renaming.moved.attr.id.into()];
                changes.extend(renaming.other.map(|other| other.attr.id.into()));
                changes
            }
            Mutation::Commit(ref commit) => vec![commit.inode.into()],
            Mutation::CommitBundle(ref bundle) => {
                let own = bundle.members.iter().filter(|member| self.store.territory.is_home(member.inode));
                own.map(|member| member.inode.into()).collect()
            }
            Mutation::SetAttr(inode, _)
            | Mutation::Allocate { inode, .. }
            | Mutation::Copy { inode, .. }
            | Mutation::Borrow { inode, .. }
            | Mutation::Own(inode, _)
            | Mutation::SetAccessAcl { inode, .. }
            | Mutation::SetXattr { inode, .. } => vec![inode.into()],
            // No other client can use a grant while the volume is delegated.
            Mutation::Delegation(_)
            | Mutation::CountFolders
            | Mutation::CreateNameless { .. }
            | Mutation::SetLock { .. }
            | Mutation::DropLocks { .. }
            | Mutation::Barrier => Vec::new(),
        })
    }
}
