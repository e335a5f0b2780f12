//! The keys of a [`super::Picture`]. The metadata crate's `keys.rs` says what each one's value is.

use millrace_core::{
    ids::{GroupId, TargetId, VolumeId, WriterId},
    layout::Protection,
};

pub const CACHES: &[u8] = b"C";
pub const STORAGE_NODES: &[u8] = b"M";
pub const OWNERS: &[u8] = b"O";
pub const VOLUMES: &[u8] = b"V";
pub const LEAVING: &[u8] = b"leaving";
pub const MANAGER: &[u8] = b"manager";
pub const ROOTS: &[u8] = b"mirror";
pub const BACKUP_WANTED: &[u8] = b"nb";
pub const DELETIONS_ORDERED: &[u8] = b"nd";
pub const IS_FREEING: &[u8] = b"nf";
pub const TEAM_LIMITS: &[u8] = b"nq";
pub const INCOMPLETE: &[u8] = b"nr";
pub const TRASH_BYTES: &[u8] = b"nt";
pub const IN_USE: &[u8] = b"nu";
pub const CRASHES: &[u8] = b"nw";
pub const GROUPS: &[u8] = b"pg";
pub const POOL: &[u8] = b"pool";
pub const TARGETS: &[u8] = b"pt";

pub fn group(id: GroupId) -> Vec<u8> {
    [GROUPS, &id.0.to_be_bytes()].concat()
}

pub fn target(id: TargetId) -> Vec<u8> {
    [TARGETS, &id.0.to_be_bytes()].concat()
}

pub fn incomplete(id: TargetId) -> Vec<u8> {
    [INCOMPLETE, &id.0.to_be_bytes()].concat()
}

pub fn in_use(protection: Protection) -> Vec<u8> {
    [IN_USE, &[protection.data(), protection.parity()]].concat()
}

pub fn crash(volume: VolumeId, writer: WriterId) -> Vec<u8> {
    [CRASHES, &volume.0.to_be_bytes(), &writer.0.to_be_bytes()].concat()
}

/// The id in the key of a group or a target, or in a target's flag.
pub fn id_in(key: &[u8], prefix: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(key.strip_prefix(prefix)?.try_into().ok()?))
}
