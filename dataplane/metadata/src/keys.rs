//! Every key in the engine. Numbers are big-endian, so that keys sort as they do.
//!
//! | Key | Value |
//! |---|---|
//! | `pool` | the pool map |
//! | `fence` | a number that changes with any group, on which batches that commit blobs are guarded |
//! | `restore`, `F` node | a restore under way, and what a node's drives offer it |
//! | `halt`, `halted-pool` | why the pool has stopped, and the map that it had |
//! | `barrier` | a counter by which the drives' logs say how much they hold |
//! | `K` target | what the metadata and that drive know of each other |
//! | `cluster-keys` | fingerprints of the keys of the cluster that runs the pool |
//! | `n` letter | a notice to every drive: `b`, the backup wanted; `c`, the last writer to crash; `t`, the bytes in the trash; `f`, that a full pool is freeing space |
//! | `leaving` | the nodes that are about to be removed |
//! | `L` name | the node that has a network-attached disk to itself (leased) |
//! | `roster` | when etcd's members were last chosen, as text (etcd only) |
//! | `archived` | that the archive has been given the pool's marker, and perhaps files |
//! | `archive-claims`, `archive-scrub` | the tokens that this pool has lately put in the marker; how the last scrub went |
//! | `last-volume` | the last volume id given out |
//! | `manager` | the member that plans moves and sorts garbage (leased) |
//! | `M` member | a live storage node (leased) |
//! | `C` node | what a client node has staged (leased) |
//! | `N` name | a volume's id |
//! | `V` volume | its description |
//! | `U` data parity volume | that the volume uses this protection |
//! | `U` data parity blob | that the blob was written with this narrower protection |
//! | `O` volume | its owner and epoch, on which the owner's batches are guarded |
//! | `H` blob volume | the record of a blob that the volume has from another, by being a copy |
//! | `H` blob object, `P` blob object | left by format 1: the record of a blob that the object replaced in an archived file |
//! | `G` blob, and what follows it in its `H` key if it had one | a blob that its holder no longer refers to |
//! | `D` target blob | a deletion that a target has yet to do |
//! | `R` target blob | that the target lacks shards of the blob |
//! | `B` group blob | that the blob has stripes in the group |
//! | `A` target blob, `E` blob | that the target, or the archive, has a blob with no record, and since when |
//! | `Y` volume inode | a file whose blobs may be worth rewriting |
//! | `S` target | how far its scrub has come |
//! | `X` lease | an export under way, whose revision must be kept (leased; etcd only) |
//! | `W` | evenly spaced keys, at which long scans are cut (leased; etcd only) |
//! | `v` volume `t` | the volume's totals and counters |
//! | `v` volume `n` | how many batches its owners have committed, on which the next is guarded |
//! | `v` volume `b` blob | a blob's record |
//! | `v` volume `r` blob inode | how many of that inode's extents refer to the blob |
//! | `v` volume `s` session | a session |
//! | `v` volume `q` session lease slot | the last mutation made through that slot, and its result |
//! | `v` volume `o` inode | a file with no name, kept until no session has it open |
//! | `v` volume `h` inode | a file that a node's local tier holds |
//! | `v` volume `w` inode | an inode with an unfinished edit |
//! | `v` volume `i` inode `i` | the inode |
//! | `v` volume `i` inode `d` cookie name | a directory entry |
//! | `v` volume `i` inode `e` end | an extent, by where it ends |
//! | `v` volume `i` inode `x` name | an extended attribute |
//! | `v` volume `i` inode `l` | the file's locks |

use millrace_core::ids::{BlobId, GroupId, InodeId, SessionId, TargetId, VolumeId, WriterId};
use millrace_engine::Key;
pub use millrace_engine::keys::{FENCE, HALT, HALTED_POOL, OWNERS, POOL, from, under, with};

pub const ARCHIVED: &[u8] = b"archived";
pub const ARCHIVE_CLAIMS: &[u8] = b"archive-claims";
pub const ARCHIVE_SCRUB: &[u8] = b"archive-scrub";
pub const TRASH_BYTES: &[u8] = b"nt";
pub const IS_FREEING: &[u8] = b"nf";
pub const ORPHAN_SHARDS: &[u8] = b"A";
pub const ORPHAN_OBJECTS: &[u8] = b"E";
pub const COMPACTIONS: &[u8] = b"Y";
pub const LEAVING: &[u8] = b"leaving";
pub const DEVICE_LOCKS: &[u8] = b"L";
pub const RESTORE: &[u8] = b"restore";
pub const BARRIER: &[u8] = b"barrier";
pub const WITNESSES: &[u8] = b"K";
pub const CLUSTER_KEYS: &[u8] = b"cluster-keys";
pub const OFFERS: &[u8] = b"F";
pub const NOTICES: &[u8] = b"n";
pub const BACKUP_WANTED: &[u8] = b"nb";
pub const LAST_CRASH: &[u8] = b"nc";
pub const LAST_VOLUME: &[u8] = b"last-volume";
pub const MANAGER: &[u8] = b"manager";
pub const MEMBERS: &[u8] = b"M";
pub const CACHES: &[u8] = b"C";
pub const VOLUMES: &[u8] = b"V";
pub const GARBAGE: &[u8] = b"G";
pub const BORROWED: &[u8] = b"H";
pub const PINS: &[u8] = b"P";
pub const DELETIONS: &[u8] = b"D";
pub const REPAIRS: &[u8] = b"R";

pub fn with_blob(prefix: &[u8], blob: BlobId) -> Key {
    [prefix, &blob.to_bytes()].concat()
}

pub fn volume_name(name: &str) -> Key {
    [b"N", name.as_bytes()].concat()
}

pub fn volume(volume: VolumeId) -> Key {
    with(VOLUMES, volume.0)
}

pub fn users_of(protection: millrace_core::layout::Protection) -> Key {
    vec![b'U', protection.data(), protection.parity()]
}

pub fn narrow(blob: &millrace_core::blob::Blob) -> Key {
    with_blob(&users_of(blob.layout.protection), blob.id)
}

pub fn compaction(volume: VolumeId, inode: InodeId) -> Key {
    with(&with(COMPACTIONS, volume.0), inode.0)
}

pub fn owner(volume: VolumeId) -> Key {
    with(OWNERS, volume.0)
}

/// `prefix` is `PINS`, `BORROWED` or `GARBAGE`.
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
    with(b"B", group.0.into())
}

pub fn witness(target: TargetId) -> Key {
    with(WITNESSES, target.0.into())
}

pub fn scrub(target: TargetId) -> Key {
    with(b"S", target.0.into())
}

/// For a key of a volume's namespace, the letter that follows the volume.
pub fn namespace_kind(key: &[u8]) -> Option<u8> {
    key.strip_prefix(b"v")?.get(8).copied()
}

/// The volume that a key describes, or is in the namespace of.
pub fn volume_of(key: &[u8]) -> Option<VolumeId> {
    let rest = key.strip_prefix(b"v").or(key.strip_prefix(VOLUMES))?;
    Some(VolumeId(u64::from_be_bytes(*rest.first_chunk()?)))
}

/// The keys that only a volume's owner writes.
#[derive(Clone, Copy)]
pub struct Namespace(pub VolumeId);

impl Namespace {
    pub fn all(self) -> Key {
        with(b"v", self.0.0)
    }

    fn kind(self, kind: u8) -> Key {
        [&self.all()[..], &[kind]].concat()
    }

    fn of_inode(self, inode: InodeId, kind: u8) -> Key {
        [&with(&self.kind(b'i'), inode.0)[..], &[kind]].concat()
    }

    pub fn totals(self) -> Key {
        self.kind(b't')
    }

    pub fn sequence(self) -> Key {
        self.kind(b'n')
    }

    pub fn blobs(self) -> Key {
        self.kind(b'b')
    }

    pub fn blob(self, blob: BlobId) -> Key {
        with_blob(&self.blobs(), blob)
    }

    /// `None` for a blob that was written to this volume.
    pub fn borrowed(self, blob: BlobId) -> Option<Key> {
        (blob.volume != self.0).then(|| with(&with_blob(BORROWED, blob), self.0.0))
    }

    /// Each holder has its own, so that the last to let go is never overlooked.
    pub fn garbage(self, blob: BlobId) -> Key {
        let key = with_blob(GARBAGE, blob);
        if blob.volume == self.0 { key } else { with(&key, self.0.0) }
    }

    pub fn references(self, blob: BlobId) -> Key {
        with_blob(&self.kind(b'r'), blob)
    }

    pub fn sessions(self) -> Key {
        self.kind(b's')
    }

    pub fn slots(self, session: SessionId) -> Key {
        with(&self.kind(b'q'), session.0)
    }

    pub fn slot(self, session: SessionId, writer: WriterId, slot: u16) -> Key {
        with(&with(&self.slots(session), writer.0), slot.into())
    }

    pub fn orphans(self) -> Key {
        self.kind(b'o')
    }

    pub fn locally_owned(self) -> Key {
        self.kind(b'h')
    }

    pub fn unfinished(self) -> Key {
        self.kind(b'w')
    }

    pub fn inode(self, inode: InodeId) -> Key {
        self.of_inode(inode, b'i')
    }

    pub fn entries(self, directory: InodeId) -> Key {
        self.of_inode(directory, b'd')
    }

    pub fn entry(self, directory: InodeId, name: &[u8]) -> Key {
        [&with(&self.entries(directory), millrace_protocol::inode::cookie(name)), name].concat()
    }

    pub fn extents(self, inode: InodeId) -> Key {
        self.of_inode(inode, b'e')
    }

    pub fn xattrs(self, inode: InodeId) -> Key {
        self.of_inode(inode, b'x')
    }

    pub fn locks(self, inode: InodeId) -> Key {
        self.of_inode(inode, b'l')
    }
}
