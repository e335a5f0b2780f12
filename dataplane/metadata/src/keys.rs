//! Every key in the engine: the reference for what is stored where.
//!
//! Numbers are big-endian, so that keys sort as the numbers do. A *leased* key vanishes when its writer stops renewing
//! its lease, and is in no backup. The bytes of a key are part of the stored format, so a few keep an earlier name. The
//! `O` and `n` keys of a volume's first part leave the part out.
//!
//! Any server may write the pool-wide keys:
//!
//! | Key | Value |
//! |---|---|
//! | `pool` | the pool map's head, on which changes to the map and orders to delete are guarded; in format 1, the whole map |
//! | `pt` target, `pg` group | a target; a group, on which the batches that commit blobs to it are guarded |
//! | `restore`, `F` node | a restore under way, and what a node's drives offer it |
//! | `restore-best`, `restore/` | which node has offered the latest pool map; the pieces of the maps offered and chosen |
//! | `halt`, `halted-pool` | why the pool has stopped, and the map's head that it had |
//! | `barrier` | a counter by which the backup drives say how far they have logged |
//! | `K` target | the drive's witness, which shows if the drive or the engine has gone back in time |
//! | `cluster-keys` | fingerprints of the keys of the cluster that runs the pool |
//! | `n` letter | a notice to every node: `b`, the backup wanted; `d`, the targets last given deletions; `t`, the bytes in the trash; `q`, the teams' limits; `f`, that a full pool is freeing space |
//! | `nr` target, `nu` data parity | a flag: that there may be `R` keys of the target, or `U` keys of the protection |
//! | `nw` volume writer-id | a writer that has lately crashed |
//! | `mirror` slot | the address of a node that watches the engine for the others (leased) |
//! | `leaving` | the nodes that are about to be removed |
//! | `L` name | the node that has a network-attached disk to itself (leased) |
//! | `roster` | for etcd's bootstrap: when its members were last chosen, as text (etcd only) |
//! | `archived` | that the archive has been given the pool's marker, and perhaps files |
//! | `archive-claims`, `archive-scrub` | the ownership tokens that this pool has lately put in the marker; how the last scrub went |
//! | `last-volume` | the last volume id given out |
//! | `manager` | the membership id of the storage node that is the manager (leased) |
//! | `M` membership id | a live storage node's report (leased) |
//! | `C` node | a client node's report of its staged copies and its local tier (leased) |
//! | `N` name | a volume's id |
//! | `V` volume | its description |
//! | `U` data parity volume | that the volume uses this protection |
//! | `U` data parity blob | that the blob was written with this narrower protection |
//! | `O` volume part | that part's owner's membership id and the owner epoch, on which the owner's batches are guarded |
//! | `H` blob volume | the record of a blob that the volume has from another, as a flattened copy or as a Dataset's import |
//! | `H` blob volume era | the record of a blob that the volume has only in its history |
//! | `e` volume | the volume's lineage: its era, the last era that a copy has, and what it is a copy of; its owner's batches are guarded on it |
//! | `Q` volume, `J` volume | that the volume's history may have more than its copies need; that it should take over what it inherits |
//! | `H` blob object, `P` blob object | left by format 1: the record of a blob that the object replaced in an archived file |
//! | `G` blob, and what follows it in its `H` key if it had one | garbage: a blob that a volume no longer refers to, or that a commit discarded |
//! | `D` target blob number | blobs that a target has yet to delete; in format 1, one blob and no number |
//! | `R` target blob | that the target lacks shards of the blob |
//! | `B` group blob | that the blob has stripes in the group |
//! | `I` band blob | in which of the 32 groups of that band the blob has stripes, in place of its `B` keys |
//! | `T` volume | that the volume's usage has lately changed |
//! | `A` target blob, `E` blob | an orphan: that the target, or the archive, has a blob with no record, and since when |
//! | `Y` volume inode | a file whose blobs may be worth rewriting |
//! | `Z` volume blob count | consecutive blobs whose small files may be worth moving into a bundle |
//! | `S` target | how far its scrub has come |
//! | `X` lease | an export under way, whose revision must be kept (leased; etcd only) |
//! | 0xff `gate`, 0xff `marker` | in the engine that the metadata moves from, how far the move is; in the one that it moves to, what it has been given |
//! | `W` | the split keys, at which long scans are cut (leased; etcd only) |
//!
//! A volume's namespace is written by its owner, except while the volume is being made, flattened or purged. The
//! manager also removes pins and history. [`crate::layers`] says how a copy reads its source's keys.
//!
//! | Key | Value |
//! |---|---|
//! | `v` volume `t` | the volume's totals and counters |
//! | `v` volume `t` part | what one part of a split volume adds to those |
//! | `v` volume `n` part | how many batches the part's owners have committed, on which the next is guarded |
//! | `v` volume `b` blob | a blob's record |
//! | `v` volume `r` blob inode | how many of that inode's extents refer to the blob |
//! | `v` volume `s` session | a session, with its client's name and its live writer id |
//! | `v` volume `q` session writer-id slot | the last mutation made through that request slot, and its result |
//! | `v` volume `d` | the session to which a relaxed volume is delegated, and how far its change log has been applied |
//! | `v` volume `o` inode | a file with no name, kept until no session has it open |
//! | `v` volume `h` inode | a locally owned file, whose bytes are in a node's local tier |
//! | `v` volume `w` inode | an inode with an unfinished edit |
//! | `v` volume `g` blob inode | a blob that a file of a split volume has let go, and that another part may have let go too |
//! | `v` volume `f` inode | the size of all that is beneath a folder, but for changes that have yet to be settled |
//! | `v` volume `j` number part | changes to folders' sizes that have yet to be settled |
//! | `v` volume `k` era copy | a pin: that the copy is of this volume as it was in that era |
//! | `v` volume `u` key era | history: the value that one of the volume's keys had until that era |
//! | `v` volume `i` inode `i` | the inode |
//! | `v` volume `i` inode `d` cookie name | a directory entry |
//! | `v` volume `i` inode `n` name | the same entry, if the directory has an index by name |
//! | `v` volume `i` inode `e` end | an extent, by where it ends |
//! | `v` volume `i` inode `x` name | an extended attribute |
//! | `v` volume `i` inode `l` | the file's locks |

use millrace_core::{
    blob::Blob,
    ids::{BlobId, GroupId, InodeId, SessionId, TargetId, VolumeId, WriterId},
    layout::Protection,
};
use millrace_engine::Key;
pub use millrace_engine::keys::{HALT, HALTED_POOL, from, under, with};
pub use millrace_protocol::picture::keys::*;

// Single records.
pub const ARCHIVED: &[u8] = b"archived";
pub const ARCHIVE_SCRUB: &[u8] = b"archive-scrub";
pub const ARCHIVE_TOKENS: &[u8] = b"archive-claims";
pub const BARRIER: &[u8] = b"barrier";
pub const CLUSTER_KEYS: &[u8] = b"cluster-keys";
pub const LAST_VOLUME: &[u8] = b"last-volume";
pub const RESTORE: &[u8] = b"restore";
pub const RESTORE_BEST: &[u8] = b"restore-best";

// Prefixes, in the order of their letters. The engine's own are `W` and `X`, and a picture's are defined with it.
pub const ORPHAN_SHARDS: &[u8] = b"A";
const GROUP_BLOBS: &[u8] = b"B";
const DELETIONS: &[u8] = b"D";
pub const ORPHAN_OBJECTS: &[u8] = b"E";
pub const OFFERS: &[u8] = b"F";
pub const GARBAGE: &[u8] = b"G";
pub const BORROWED: &[u8] = b"H";
const BAND_BLOBS: &[u8] = b"I";
pub const FLATTENINGS: &[u8] = b"J";
pub const WITNESSES: &[u8] = b"K";
pub const DEVICE_LOCKS: &[u8] = b"L";
const VOLUME_NAMES: &[u8] = b"N";
pub const PINS: &[u8] = b"P";
pub const PRUNINGS: &[u8] = b"Q";
pub const REPAIRS: &[u8] = b"R";
const SCRUBS: &[u8] = b"S";
pub const USAGE_CHANGES: &[u8] = b"T";
const PROTECTION_USERS: u8 = b'U';
pub const COMPACTIONS: &[u8] = b"Y";
pub const BUNDLINGS: &[u8] = b"Z";
const LINEAGES: &[u8] = b"e";
pub const RESTORE_MAPS: &[u8] = b"restore/";
const NAMESPACES: &[u8] = b"v";

/// The letters that follow the volume in the keys of its namespace.
pub mod kind {
    pub const BLOB: u8 = b'b';
    pub const DELEGATION: u8 = b'd';
    pub const FOLDER_SIZE: u8 = b'f';
    pub const LET_GO: u8 = b'g';
    pub const LOCALLY_OWNED: u8 = b'h';
    pub const INODE: u8 = b'i';
    pub const SIZE_CHANGES: u8 = b'j';
    pub const PIN: u8 = b'k';
    pub const SEQUENCE: u8 = b'n';
    pub const ORPHAN: u8 = b'o';
    pub const REQUEST_SLOT: u8 = b'q';
    pub const REFERENCE: u8 = b'r';
    pub const SESSION: u8 = b's';
    pub const TOTALS: u8 = b't';
    pub const HISTORY: u8 = b'u';
    pub const UNFINISHED: u8 = b'w';
}

/// The letters that follow the inode in the keys of [`kind::INODE`].
pub mod part {
    pub const ENTRY: u8 = b'd';
    pub const EXTENT: u8 = b'e';
    pub const INODE: u8 = b'i';
    pub const LOCKS: u8 = b'l';
    pub const NAME: u8 = b'n';
    pub const XATTR: u8 = b'x';
}

pub fn with_blob(prefix: &[u8], blob: BlobId) -> Key {
    [prefix, &blob.to_bytes()].concat()
}

pub fn volume_name(name: &str) -> Key {
    [VOLUME_NAMES, name.as_bytes()].concat()
}

pub fn volume(volume: VolumeId) -> Key {
    with(VOLUMES, volume.0)
}

/// The prefix of the volumes, and the narrow blobs, that have a protection.
pub fn users_of(protection: Protection) -> Key {
    vec![PROTECTION_USERS, protection.data(), protection.parity()]
}

pub fn user_of(protection: Protection, volume: VolumeId) -> Key {
    with(&users_of(protection), volume.0)
}

/// The key that keeps a protection in use for as long as this blob, which is narrower than its volume, exists.
pub fn narrow(blob: &Blob) -> Key {
    with_blob(&users_of(blob.layout.protection), blob.id)
}

pub fn compaction(volume: VolumeId, inode: InodeId) -> Key {
    with(&with(COMPACTIONS, volume.0), inode.0)
}

pub fn bundling(volume: VolumeId, first: BlobId, count: u64) -> Key {
    with(&with_blob(&with(BUNDLINGS, volume.0), first), count)
}

pub fn lineage(volume: VolumeId) -> Key {
    with(LINEAGES, volume.0)
}

fn with_part(mut key: Key, part: u8) -> Key {
    key.extend((part > 0).then_some(part));
    key
}

pub fn owner(volume: VolumeId, part: u8) -> Key {
    with_part(with(OWNERS, volume.0), part)
}

/// A key of a pin that format 1 left. `prefix` is `PINS`, `BORROWED` or `GARBAGE`.
pub fn pin(prefix: &[u8], blob: BlobId, object: BlobId) -> Key {
    with_blob(&with_blob(prefix, blob), object)
}

pub fn deletions(target: TargetId) -> Key {
    with(DELETIONS, target.0.into())
}

pub fn repairs(target: TargetId) -> Key {
    with(REPAIRS, target.0.into())
}

pub fn blobs_in(group: GroupId) -> Key {
    with(GROUP_BLOBS, group.0.into())
}

pub fn blobs_in_band(band: u32) -> Key {
    with(BAND_BLOBS, band.into())
}

pub fn witness(target: TargetId) -> Key {
    with(WITNESSES, target.0.into())
}

pub fn scrub(target: TargetId) -> Key {
    with(SCRUBS, target.0.into())
}

/// Where the kind is in the key of a namespace, after the volume.
pub const SUFFIX_START: usize = 9;

/// The [`kind`] of a key, or `None` if the key is in no volume's namespace.
pub fn namespace_kind(key: &[u8]) -> Option<u8> {
    key.strip_prefix(NAMESPACES)?.get(8).copied()
}

/// What all keys of an inode begin with, if this is one of them.
pub fn inode_prefix(key: &[u8]) -> Option<Key> {
    key.get(..SUFFIX_START + 9).filter(|_| namespace_kind(key) == Some(kind::INODE)).map(<[u8]>::to_vec)
}

/// The inode that a key is of.
pub fn inode_of(key: &[u8]) -> Option<InodeId> {
    Some(InodeId(u64::from_be_bytes(*inode_prefix(key)?.last_chunk()?)))
}

/// The volume that a key describes, or is in the namespace of.
pub fn volume_of(key: &[u8]) -> Option<VolumeId> {
    let rest = [NAMESPACES, VOLUMES, LINEAGES].iter().find_map(|prefix| key.strip_prefix(*prefix))?;
    Some(VolumeId(u64::from_be_bytes(*rest.first_chunk()?)))
}

/// The keys of one volume's namespace.
#[derive(Clone, Copy)]
pub struct NamespaceKeys {
    pub volume: VolumeId,
}

pub fn namespace(volume: VolumeId) -> NamespaceKeys {
    NamespaceKeys { volume }
}

impl NamespaceKeys {
    pub fn all(self) -> Key {
        with(NAMESPACES, self.volume.0)
    }

    pub fn kind(self, kind: u8) -> Key {
        [&self.all()[..], &[kind]].concat()
    }

    /// The prefix of the inode's record and of all its other parts.
    pub fn of(self, inode: InodeId) -> Key {
        with(&self.kind(kind::INODE), inode.0)
    }

    fn of_inode(self, inode: InodeId, part: u8) -> Key {
        [&self.of(inode)[..], &[part]].concat()
    }

    pub fn totals(self) -> Key {
        self.kind(kind::TOTALS)
    }

    pub fn totals_of(self, part: u8) -> Key {
        [&self.totals()[..], &[part]].concat()
    }

    pub fn let_go(self, blob: BlobId, inode: InodeId) -> Key {
        with(&with_blob(&self.kind(kind::LET_GO), blob), inode.0)
    }

    pub fn folder_size(self, folder: InodeId) -> Key {
        with(&self.kind(kind::FOLDER_SIZE), folder.0)
    }

    pub fn size_changes(self, number: u64, part: u8) -> Key {
        [&with(&self.kind(kind::SIZE_CHANGES), number)[..], &[part]].concat()
    }

    pub fn sequence(self, part: u8) -> Key {
        with_part(self.kind(kind::SEQUENCE), part)
    }

    pub fn blobs(self) -> Key {
        self.kind(kind::BLOB)
    }

    pub fn blob(self, blob: BlobId) -> Key {
        with_blob(&self.blobs(), blob)
    }

    /// The pool-wide key by which this volume keeps another's blob alive. A blob that was written to this volume
    /// has none.
    pub fn borrowed(self, blob: BlobId) -> Option<Key> {
        (blob.volume != self.volume).then(|| with(&with_blob(BORROWED, blob), self.volume.0))
    }

    /// The key under which this volume gives a blob up. Each volume has its own, so that the last to give the blob
    /// up is never overlooked.
    pub fn garbage(self, blob: BlobId) -> Key {
        let key = with_blob(GARBAGE, blob);
        if blob.volume == self.volume { key } else { with(&key, self.volume.0) }
    }

    /// The same two keys for a blob that the volume has in its history, until an era.
    pub fn remembered(self, prefix: &[u8], blob: BlobId, era: u32) -> Key {
        with(&with(&with_blob(prefix, blob), self.volume.0), era.into())
    }

    pub fn pins(self) -> Key {
        self.kind(kind::PIN)
    }

    pub fn pin(self, era: u32, copy: VolumeId) -> Key {
        with(&with(&self.pins(), era.into()), copy.0)
    }

    pub fn references(self, blob: BlobId) -> Key {
        with_blob(&self.kind(kind::REFERENCE), blob)
    }

    pub fn sessions(self) -> Key {
        self.kind(kind::SESSION)
    }

    pub fn session(self, session: SessionId) -> Key {
        with(&self.sessions(), session.0)
    }

    pub fn slots(self, session: SessionId) -> Key {
        with(&self.kind(kind::REQUEST_SLOT), session.0)
    }

    pub fn slot(self, session: SessionId, writer: WriterId, slot: u16) -> Key {
        with(&with(&self.slots(session), writer.0), slot.into())
    }

    pub fn delegation(self) -> Key {
        self.kind(kind::DELEGATION)
    }

    pub fn orphans(self) -> Key {
        self.kind(kind::ORPHAN)
    }

    pub fn orphan(self, inode: InodeId) -> Key {
        with(&self.orphans(), inode.0)
    }

    pub fn locally_owned(self) -> Key {
        self.kind(kind::LOCALLY_OWNED)
    }

    pub fn locally_owned_file(self, inode: InodeId) -> Key {
        with(&self.locally_owned(), inode.0)
    }

    pub fn unfinished(self) -> Key {
        self.kind(kind::UNFINISHED)
    }

    pub fn unfinished_edit(self, inode: InodeId) -> Key {
        with(&self.unfinished(), inode.0)
    }

    pub fn inode(self, inode: InodeId) -> Key {
        self.of_inode(inode, part::INODE)
    }

    pub fn entries(self, directory: InodeId) -> Key {
        self.of_inode(directory, part::ENTRY)
    }

    pub fn entry(self, directory: InodeId, name: &[u8]) -> Key {
        [&with(&self.entries(directory), millrace_protocol::inode::cookie(name)), name].concat()
    }

    /// With an empty name, this is the prefix of the directory's index.
    pub fn indexed_name(self, directory: InodeId, name: &[u8]) -> Key {
        [&self.of_inode(directory, part::NAME), name].concat()
    }

    pub fn extents(self, inode: InodeId) -> Key {
        self.of_inode(inode, part::EXTENT)
    }

    pub fn xattrs(self, inode: InodeId) -> Key {
        self.of_inode(inode, part::XATTR)
    }

    pub fn locks(self, inode: InodeId) -> Key {
        self.of_inode(inode, part::LOCKS)
    }
}
