//! Applying each mutation once, however often it is sent.
//!
//! A mutation travels in one of its session's request slots. Its result is stored under that slot in the same batch
//! as its changes, so a repeat gets the stored result. The slot's next mutation overwrites that result.

use millrace_core::ids::SessionId;
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::Time,
    metadata::{Allocation, DirectoryName, Mutation, NewInode, Piece, Reply, SLOTS, Tenure, Ticket},
};

use super::{
    Edited, Namespace,
    files::FileOffset,
    grantable::Effects,
    history::Change,
    refusal::{BlobFate, Refusal},
};
use crate::records::RequestSlot;

impl Namespace {
    /// Applies a mutation, unless its ticket has been seen before. A refusal is stored like a success, or a delayed
    /// copy of the request could succeed after it.
    pub(super) async fn mutate_once(
        &mut self,
        tenure: Tenure,
        ticket: Ticket,
        mutation: Mutation,
    ) -> Result<Reply> {
        let key = self.keys.slot(tenure.session, tenure.writer, ticket.slot);
        match self.store.get::<RequestSlot>(&key).await? {
            Some(last) if last.sequence == ticket.sequence => return last.reply(),
            Some(last) if last.sequence > ticket.sequence => {
                return Err(Error::Invalid("a stale request".into()));
            }
            _ if ticket.slot >= SLOTS => return Err(Error::Invalid("no such slot".into())),
            _ => {}
        }

        self.now = ticket.time.unwrap_or_else(Time::now);
        self.edited = None;
        self.quotas.keep();
        self.effects = Some(Effects::default());
        let reply = match self.mutate(tenure, &mutation).await {
            Ok(reply) => {
                self.note_success(tenure.session, &mutation, &reply);
                Ok(reply)
            }
            Err(Refusal { error: error @ Error::Unavailable(_), .. }) => return Err(error),
            Err(Refusal { error, blobs }) => {
                self.undo(&mutation, blobs);
                Err(error)
            }
        };

        let slot = RequestSlot {
            sequence: ticket.sequence,
            origin: ticket.origin,
            reply: RequestSlot::encode(&reply),
        };
        self.store.put(key, &slot);
        self.store.keep().await?;
        reply
    }

    /// Rolls a refused mutation back, and does with its blobs as the refusal says.
    fn undo(&mut self, mutation: &Mutation, blobs: BlobFate) {
        self.roll_back();
        self.effects = Some(Effects::default());
        let discarded = match (blobs, mutation) {
            (BlobFate::Discarded, Mutation::Commit(commit)) => &commit.blobs[..],
            (BlobFate::Discarded, Mutation::CommitBundle(bundle)) => &bundle.blobs,
            _ => &[],
        };
        for written in discarded {
            self.discard_unused(written);
        }
    }

    /// Brings what is kept in memory about readers and changed bytes up to date with a mutation that was applied.
    fn note_success(&mut self, session: SessionId, mutation: &Mutation, reply: &Reply) {
        if let (Mutation::Create { .. } | Mutation::CreateNameless { .. }, Reply::Attr(attr)) =
            (mutation, reply)
        {
            self.readers.note_interest(session, attr.id);
            return;
        }

        let Some(edited) = self.edited.take() else { return };
        let pieces = if let Mutation::Commit(commit) = mutation { &commit.pieces[..] } else { &[] };
        self.note_edit(session, edited, pieces);
    }

    /// Remembers which bytes of a file a session has changed, with these pieces if it committed any.
    pub(super) fn note_edit(
        &mut self,
        session: SessionId,
        Edited { file, ranges }: Edited,
        pieces: &[Piece],
    ) {
        if !ranges.is_empty() {
            self.readers.note_change(session, file);
        }
        let is_append = pieces.iter().any(|piece| piece.append);
        let author = (!is_append).then_some(session);
        self.history.record(file.inode, Change { data_version: file.data_version, author, ranges });
    }

    pub(super) async fn mutate(
        &mut self,
        tenure: Tenure,
        mutation: &Mutation,
    ) -> std::result::Result<Reply, Refusal> {
        let session = tenure.session;
        let reply = match *mutation {
            Mutation::Commit(ref commit) => return self.commit(tenure, commit).await.map(Reply::from),
            Mutation::CommitBundle(ref bundle) => {
                return self.commit_bundle(tenure, bundle).await.map(Reply::from);
            }
            _ if self.volume.is_snapshot() && mutation.changes_files() => errno(libc::EROFS),
            Mutation::Create { parent, ref name, mode, uid, gid, device, ref target, umask } => self
                .create(
                    DirectoryName { parent, name },
                    NewInode { mode, uid, gid, umask },
                    device,
                    target.clone(),
                )
                .await
                .map(Reply::from),
            Mutation::CreateNameless { parent, new } => {
                self.create_nameless(parent, new).await.map(Reply::from)
            }
            Mutation::Link { inode, parent, ref name } => {
                self.link(session, inode, DirectoryName { parent, name }).await.map(Reply::from)
            }
            Mutation::Remove { parent, ref name, directory } => {
                self.remove(DirectoryName { parent, name }, directory).await.map(Reply::from)
            }
            Mutation::Rename { parent, ref name, new_parent, ref new_name, mode } => {
                let from = DirectoryName { parent, name };
                let to = DirectoryName { parent: new_parent, name: new_name };
                self.rename(from, to, mode).await.map(Reply::from)
            }
            Mutation::SetAttr(inode, changes) => self.set_attr(inode, changes).await.map(Reply::from),
            Mutation::Allocate { inode, offset, len, punch, keep_size } => {
                self.allocate(inode, Allocation { offset, len, punch, keep_size }).await.map(Reply::from)
            }
            Mutation::Copy { source, source_offset, inode, offset, len } => {
                let from = FileOffset { inode: source, offset: source_offset };
                self.copy_range(from, FileOffset { inode, offset }, len).await.map(Reply::from)
            }
            Mutation::Borrow { source, source_offset, inode, offset, len } => {
                self.borrow(source, source_offset, FileOffset { inode, offset }, len).await.map(Reply::from)
            }
            Mutation::Own(inode, ref step) => self.own_locally(inode, step).await.map(Reply::from),
            Mutation::SetXattr { inode, ref name, ref value, must_exist } => {
                self.set_xattr(inode, name, value.as_ref(), must_exist).await.map(Reply::from)
            }
            Mutation::SetAccessAcl { inode, ref value, clears_set_group } => {
                self.set_access_acl(inode, value.as_ref(), clears_set_group).await.map(Reply::from)
            }
            Mutation::CountFolders => self.count_folders().await.map(Reply::from),
            Mutation::SetLock { inode, lock, pages, is_closing } => {
                self.set_lock(session, inode, lock, pages, is_closing).await.map(Reply::from)
            }
            Mutation::DropLocks { inode, handle } => {
                self.drop_locks(session, inode, handle).await.map(Reply::from)
            }
            Mutation::Delegation(ref step) => self.delegate(tenure, step).await.map(Reply::from),
            Mutation::Barrier => Ok(Reply::Done(())),
        };
        // Only commits and change logs bring blobs, and a log that is refused keeps them.
        reply.map_err(Refusal::keeping_blobs)
    }
}
