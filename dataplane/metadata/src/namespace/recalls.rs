//! Which inodes and names a mutation changes, and so which cache grants must be recalled before it runs.

use millrace_protocol::{
    error::{Error, Result},
    inode::Name,
    metadata::{DirectoryName, GranteeId, Mutation, Response, Stamp, Tenure},
};
use tokio::sync::oneshot;

use super::{Namespace, cache_grants::Change};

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

    /// Recalls the cache grants that stand in a mutation's way, and returns whether it can go ahead now.
    /// A mutation whose session has ended goes ahead, to be refused.
    pub async fn make_way(&mut self, tenure: Tenure, mutation: &Mutation) -> Result<bool> {
        if self.sessions.check(tenure).is_err() {
            return Ok(true);
        }

        let changes = match self.changes(mutation).await {
            Ok(changes) if changes.is_empty() => return Ok(true),
            Ok(changes) => changes,
            Err(error @ Error::Unavailable(_)) => return Err(error),
            // The mutation makes the same checks, and is refused. A kernel that forgets a folder's name also unmounts
            // what is mounted beneath it, so nothing may be recalled for a change that will not happen.
            Err(_) => return Ok(true),
        };

        let mut grants = self.grants.lock();
        for change in changes.iter().filter(|change| change.name.is_none()) {
            for session in grants.other_sessions(tenure.writer, change.inode) {
                self.readers.note_interest(session, change.inode);
            }
        }
        Ok(grants.recall(tenure.writer, &changes))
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
                bundle.members.iter().map(|member| member.inode.into()).collect()
            }
            Mutation::SetAttr(inode, _)
            | Mutation::Allocate { inode, .. }
            | Mutation::Copy { inode, .. }
            | Mutation::Borrow { inode, .. }
            | Mutation::Own(inode, _)
            | Mutation::SetXattr { inode, .. } => vec![inode.into()],
            // No other client can use a grant while the volume is delegated.
            Mutation::Delegation(_)
            | Mutation::CreateNameless { .. }
            | Mutation::SetLock { .. }
            | Mutation::DropLocks { .. }
            | Mutation::Barrier => Vec::new(),
        })
    }
}
