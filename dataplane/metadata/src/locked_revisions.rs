//! Keeping an import from changing a Dataset's locked revisions.
//!
//! An import's token can write the Dataset's whole volume, and a namespace's editors can read that token. A revision's
//! files are shared with later revisions by hard links, so what is protected is the inodes, whatever their names.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::{
    dataset::Revision,
    error::{Error, Result},
    inode::Entry,
    metadata::Mutation,
};
use parking_lot::Mutex;

use crate::{catalog::Catalog, keys};

/// Of how many revisions the inodes are remembered.
const MAX_REMEMBERED: usize = 1024;

/// A revision's directory, with the end of its lock. Nothing in it can change until then.
#[derive(PartialEq, Eq, Hash)]
struct Locked {
    volume: VolumeId,
    directory: String,
    until_s: u64,
}

#[derive(Default)]
pub struct LockedRevisions(Mutex<HashMap<Locked, Arc<BTreeSet<InodeId>>>>);

/// The inodes whose contents or attributes a mutation changes, but for their counts of links. It is `None` for one
/// that could change any.
fn changed_by(mutation: &Mutation) -> Option<Vec<InodeId>> {
    use Mutation::*;
    Some(match *mutation {
        Create { parent, .. }
        | CreateNameless { parent, .. }
        | Link { parent, .. }
        | Remove { parent, .. } => {
            vec![parent]
        }
        Rename { parent, new_parent, .. } => vec![parent, new_parent],
        SetAttr(inode, _)
        | Own(inode, _)
        | Allocate { inode, .. }
        | Copy { inode, .. }
        | Borrow { inode, .. }
        | SetXattr { inode, .. }
        | SetAccessAcl { inode, .. } => vec![inode],
        Commit(ref commit) => vec![commit.inode],
        CommitBundle(ref bundle) => bundle.members.iter().map(|member| member.inode).collect(),
        CountFolders | SetLock { .. } | DropLocks { .. } | Barrier => Vec::new(),
        Delegation(_) => return None,
    })
}

/// Whether a mutation takes a name of the root from what has it.
fn displaces(mutation: &Mutation, directory: &str) -> bool {
    let is_it = |parent: &InodeId, name: &[u8]| *parent == InodeId::ROOT && name == directory.as_bytes();
    match mutation {
        Mutation::Remove { parent, name, .. } => is_it(parent, name),
        Mutation::Rename { parent, name, new_parent, new_name, .. } => {
            is_it(parent, name) || is_it(new_parent, new_name)
        }
        _ => false,
    }
}

impl LockedRevisions {
    /// Fails if the mutation would change one of these revisions that is locked.
    pub async fn check(
        &self,
        catalog: &Catalog,
        volume: VolumeId,
        revisions: &[Revision],
        mutation: &Mutation,
    ) -> Result<()> {
        for revision in revisions.iter().filter(|revision| revision.locked_until_s > 0) {
            let changed = changed_by(mutation).ok_or(Error::Denied)?;
            let inodes = self.inodes(catalog, volume, revision).await?;
            if displaces(mutation, &revision.directory) || changed.iter().any(|inode| inodes.contains(inode))
            {
                return Err(Error::Errno(libc::EPERM));
            }
        }
        Ok(())
    }

    /// The revision's directory, and its files.
    async fn inodes(
        &self,
        catalog: &Catalog,
        volume: VolumeId,
        revision: &Revision,
    ) -> Result<Arc<BTreeSet<InodeId>>> {
        let locked =
            Locked { volume, directory: revision.directory.clone(), until_s: revision.locked_until_s };
        if let Some(known) = self.0.lock().get(&locked) {
            return Ok(known.clone());
        }
        let directory = catalog.find_folder(volume, &revision.directory).await?;
        let range = keys::under(&keys::namespace(volume).entries(directory));
        let entries: Vec<Entry> = catalog.layers(volume).await?.all(range).await?;
        let inodes =
            Arc::new(BTreeSet::from_iter(entries.iter().map(|entry| entry.inode).chain([directory])));

        let mut remembered = self.0.lock();
        if remembered.len() >= MAX_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(locked, inodes.clone());
        Ok(inodes)
    }
}
