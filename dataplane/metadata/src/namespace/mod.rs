//! One volume's file system logic, written once over the engine.
//!
//! A [`Namespace`] is the state of the owner of a volume, or of one part of it. The other files of this folder add its operations, one subject
//! to a file.
//!
//! | Files | Subject |
//! |---|---|
//! | `calls`, `mutations` | The way in: choosing a call's operation, and applying a mutation once. |
//! | `directories`, `name_index`, `orphans` | Creating files, folders and symlinks; linking, renaming, removing and listing. |
//! | `attributes`, `acls`, `locks` | Modes, times, extended attributes, ACLs and locks. |
//! | `folder_sizes`, `folder_quotas`, `folder_census` | How much is beneath each folder, and how much may be. |
//! | `commits`, `bundles`, `refusal`, `files` | Changing a file's bytes, and the quota. |
//! | `extents`, `holes`, `history` | A file's map, and who lately changed it. |
//! | `sessions`, `releases`, `terms`, `local_ownership` | What each client has. |
//! | `cache_grants`, `cache_term`, `grantable`, `recalls`, `readers` | Keeping clients' caches right. |
//! | `delegation`, `change_log` | Letting one mount of a relaxed volume make its changes first, and send them later. |
//! | `copies`, `borrowing` | Snapshots, clones, and Datasets that share a volume's blobs. |
//! | `territory`, `parts`, `wide` | Serving one part of a volume that is split among servers. |
//! | `transaction`, `known`, `neighbours` | Reading and writing the engine, and sparing it reads. |
//!
//! Operations run one at a time. Each reads and writes a [`Transaction`], and is rolled back if it fails. What is
//! kept in memory beside the transaction is not rolled back, so an operation changes that only once it can no
//! longer be refused. [`Error::Unavailable`] is different from the other errors. It means that the engine's state is
//! unknown, so it is never stored as a mutation's result, and the owner stops.
//!
//! Permissions are the mounting kernel's to check.

pub mod cache_grants;
pub mod parts;
pub mod territory;
pub mod transaction;

mod acls;
mod attributes;
mod borrowing;
mod bundles;
mod cache_term;
mod calls;
mod change_log;
mod commits;
mod copies;
mod delegation;
mod directories;
mod extents;
mod files;
mod folder_census;
mod folder_quotas;
mod folder_sizes;
mod grantable;
mod history;
mod holes;
mod known;
mod local_ownership;
mod locks;
mod mutations;
mod name_index;
mod neighbours;
mod orphans;
mod readers;
mod recalls;
mod refusal;
mod releases;
mod sessions;
mod terms;
mod wide;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use millrace_core::{
    ids::{InodeId, PoolId, SessionId},
    pool_map::PoolMap,
    ranges::Ranges,
};
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, Time},
    metadata::{CachedFile, RELEASE_DELAY},
    volume::{Usage, Volume},
};
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::neighbours::Scan;
use self::{
    bundles::LatelyNoted, cache_grants::CacheGrants, copies::Copies, delegation::Delegation,
    folder_quotas::Quotas, folder_sizes::FolderSizes, grantable::Effects, history::History,
    holes::ProvenHoles, locks::Closing, name_index::Indexing, readers::Readers, sessions::Sessions,
    terms::KnownTeams, territory::Territory, transaction::Transaction,
};
use crate::{
    catalog::{Catalog, volumes::USAGE_MARK_INTERVAL},
    keys,
    rate_shares::RateShares,
    records::{Inode, Totals},
};

/// An owner with no sessions and no requests for this long frees its memory.
const IDLE_AFTER: Duration = Duration::from_secs(10);

/// All that a volume's owner knows of the volume.
pub struct Namespace {
    pub store: Transaction,
    catalog: Catalog,
    volume: Volume,
    keys: keys::NamespaceKeys,
    /// The pool map as of the last commit of blobs.
    map: PoolMap,
    sessions: Sessions,
    shares: RateShares,
    teams: KnownTeams,
    sizes: FolderSizes,
    quotas: Quotas,
    copies: Copies,
    grants: Arc<Mutex<CacheGrants>>,
    pub delegation: Delegation,
    pub readers: Readers,
    history: History,
    closing: Closing,
    /// The time of the mutation in hand.
    now: Time,
    /// The bytes that the mutation in hand changes.
    edited: Option<Edited>,
    /// The inodes and names that the mutation in hand has changed. It is `None` between mutations.
    effects: Option<Effects>,
    /// Whether any inode may have an unfinished edit. It saves a scan on every round of housekeeping.
    has_unfinished: bool,
    holes: ProvenHoles,
    lately_noted: LatelyNoted,
    /// For each directory whose index is being built, the first entry that it may lack.
    indexing: Indexing,
    /// The attributes of wide folders, as read since the calls in hand arrived.
    pub composed: BTreeMap<InodeId, Attr>,
    /// When to look next for the blobs that several parts have let go.
    let_go_due: Instant,
    /// Whether this owner has divided the volume anew, and so must stop once that is committed.
    pub is_redivided: bool,
    /// When the volume was last marked as one whose usage has changed.
    usage_marked: Option<Instant>,
    last_call: Instant,
}

/// The bytes of a file that a mutation has changed, and the version that the file then has.
struct Edited {
    file: CachedFile,
    ranges: Ranges,
}

impl Namespace {
    pub async fn load(
        store: Transaction,
        catalog: Catalog,
        volume: Volume,
        grants: Arc<Mutex<CacheGrants>>,
        session_timeout: Duration,
    ) -> Result<Self> {
        let keys = keys::namespace(volume.id);
        let map = catalog.map().await?;
        let sessions = Sessions::load(&store.layers, keys, &store.territory, session_timeout).await?;
        let delegation = Delegation::load(&*store.engine, &volume, session_timeout).await?;
        Ok(Self {
            store,
            catalog,
            volume,
            keys,
            map,
            readers: Readers::new(sessions.ids()),
            history: History::default(),
            closing: Closing::default(),
            now: Time::now(),
            edited: None,
            effects: None,
            sessions,
            delegation,
            shares: RateShares::default(),
            teams: KnownTeams::default(),
            sizes: FolderSizes::new(),
            quotas: Quotas::default(),
            copies: Copies::default(),
            grants,
            has_unfinished: true,
            holes: ProvenHoles::new(),
            lately_noted: LatelyNoted::new(),
            indexing: Indexing::default(),
            composed: BTreeMap::new(),
            let_go_due: Instant::now(),
            is_redivided: false,
            usage_marked: None,
            last_call: Instant::now(),
        })
    }

    /// Does a bounded piece of background work, and returns whether more is waiting.
    pub async fn keep_house(&mut self) -> Result<bool> {
        self.grants.lock().expire();
        self.closing.retain(|_, closed| closed.elapsed() < RELEASE_DELAY);
        self.expire_sessions().await?;
        self.tend_delegation().await?;

        let is_collecting = self.let_go_due <= Instant::now() && self.collect_let_go().await?;
        let is_reaping = self.reap_orphans().await?;
        let is_settling = self.settle_sizes().await?;
        Ok(self.advance_unfinished().await? || is_reaping || is_collecting || is_settling)
    }

    pub fn pool(&self) -> PoolId {
        self.map.pool
    }

    pub fn session_count(&self) -> usize {
        self.sessions.count()
    }

    pub fn has_session(&self, session: SessionId) -> bool {
        self.sessions.is_live(session)
    }

    pub fn is_idle(&self) -> bool {
        self.sessions.count() == 0 && self.last_call.elapsed() > IDLE_AFTER
    }

    /// Forgets the operation in hand.
    fn roll_back(&mut self) {
        self.holes.roll_back();
        self.quotas.roll_back();
        self.usage_marked.take_if(|marked| *marked >= self.last_call);
        self.store.roll_back();
    }

    async fn find_inode(&mut self, id: InodeId) -> Result<Option<Inode>> {
        self.store.get(&self.keys.inode(id)).await
    }

    /// An inode that must exist. If it does not, ESTALE makes the kernel look its name up again.
    async fn inode(&mut self, id: InodeId) -> Result<Inode> {
        self.find_inode(id).await?.ok_or(Error::Errno(libc::ESTALE))
    }

    fn save(&mut self, inode: &Inode) {
        self.store.put(self.keys.inode(inode.attr.id), inode);
        self.sizes.forget(inode.attr.id);
        self.note_changed(inode.attr.id);
    }

    fn note_changed(&mut self, id: InodeId) {
        if let Some(effects) = &mut self.effects {
            effects.inodes.push(id);
        }
    }

    fn totals_key(&self) -> Vec<u8> {
        let Territory { division, part } = &self.store.territory;
        if division.is_split() { self.keys.totals_of(*part) } else { self.keys.totals() }
    }

    /// The totals that this owner keeps: in a split volume, those of its part.
    async fn totals(&mut self) -> Result<Totals> {
        self.store.get(&self.totals_key()).await?.ok_or(Error::NoSuchVolume)
    }

    async fn usage(&mut self) -> Result<Usage> {
        Ok(self.totals().await?.usage)
    }

    async fn update_totals(&mut self, change: impl FnOnce(&mut Totals)) -> Result<Totals> {
        let mut totals = self.totals().await?;
        let before = totals.usage;
        change(&mut totals);
        if totals.usage != before
            && self.usage_marked.is_none_or(|marked| marked.elapsed() >= USAGE_MARK_INTERVAL)
        {
            self.store.put(keys::with(keys::USAGE_CHANGES, self.volume.id.0), &self.volume.id);
            self.usage_marked = Some(Instant::now());
        }
        self.store.put(self.totals_key(), &totals);
        Ok(totals)
    }

    /// Refuses to add to an engine that is nearly full.
    fn check_room(&self) -> Result<()> {
        // A change log is bounded, and its changes have returned already.
        if self.store.engine.nearly_full() && !self.delegation.is_applying {
            errno(libc::ENOSPC)
        } else {
            Ok(())
        }
    }
}

/// Whether storing this many bytes in all would exceed the volume's quota.
fn exceeds_quota(usage: Usage, stored_bytes: u64) -> bool {
    usage.quota_bytes.is_some_and(|quota| stored_bytes > quota)
}
