//! What the catalog knows of a Dataset: its revisions, the import under way, and who reads it.

pub mod cache_report;

mod update;

use std::collections::BTreeMap;

use millrace_core::ids::VolumeId;
use serde::{Deserialize, Serialize};

pub use self::update::DatasetUpdate;

pub const MAX_CLAIMS: usize = 128;
pub const MAX_LOCKED_REVISIONS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatasetState {
    /// Newest first. Each is whole and verified.
    pub revisions: Vec<Revision>,
    /// How many to keep besides the newest, and besides those that are spared or locked, or that a claim names.
    pub history: u8,
    /// The name of the import that has been asked for. No other can publish, and it can only once.
    pub requested: Option<String>,
    /// The directory in which that import is being put together.
    pub importing: Option<String>,
    pub progress: Option<Progress>,
    /// Why its last attempt failed.
    pub failure: Option<String>,
    /// The last import to succeed, and when, in seconds since the Unix epoch.
    pub imported: Option<(String, u64)>,
    /// Directories for the manager to remove.
    pub retired: Vec<String>,
    pub claims: Vec<Claim>,
    /// The volume whose blobs its import may share.
    #[serde(default)]
    pub lender: Option<VolumeId>,
    /// While this is set, the import lists its source and then waits.
    #[serde(default)]
    pub proof: Option<Proof>,
    /// Revisions that are kept for claims which have gone and may come back: each digest, and until when.
    #[serde(default)]
    pub spared: BTreeMap<String, u64>,
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub steps: Steps,
}

/// Where the requested import stands in the steps before and after copying.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steps {
    /// How many files the listing that is under way has found, before `spec.include` and `spec.exclude`.
    pub found_files: u64,
    pub clearance: Option<Clearance>,
    /// What the import waits for, in a volume that has a quota.
    #[serde(default)]
    pub wanted_room: Option<WantedRoom>,
}

/// The room that an import has asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WantedRoom {
    /// What the volume stored at the time.
    pub stored_bytes: u64,
    pub more_bytes: u64,
}

impl WantedRoom {
    /// The quota that gives that room. It falls if the volume now stores less, as after a revision has been removed.
    pub fn quota_bytes(self, now_stored_bytes: u64) -> u64 {
        self.stored_bytes.min(now_stored_bytes).saturating_add(self.more_bytes)
    }
}

/// How the import of a claim learns, once it has read everything, that no pod or Job is still writing to the claim.
/// Each question has a number of its own, so that no answer is older than its question.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Clearance {
    Asked(u64),
    Given(u64),
}

/// How a new Dataset shows that it may adopt an earlier one's revisions: its own import, with its own credentials,
/// arrives at the same digest of the source's listing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Proof {
    Wanted,
    Listing(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// A digest of paths, modes, sizes and contents, in hexadecimal.
    pub digest: String,
    /// The directory of the Dataset's volume that holds it.
    pub directory: String,
    /// A digest of the source's listing, which tells whether importing again would change anything.
    pub listing: String,
    /// The source's own name for what was read, such as a commit.
    pub snapshot: Option<String>,
    pub files: u64,
    pub bytes: u64,
    /// Keys that were left out because they cannot be files.
    pub skipped: u64,
    /// Until when it cannot be removed, in seconds since the Unix epoch.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub locked_until_s: u64,
}

impl Revision {
    /// The digest names a folder on every node, and comes from a tenant's Job.
    pub fn is_well_formed(&self) -> bool {
        let words = [&self.digest, &self.directory, &self.listing];
        self.digest.len() == 64 && words.into_iter().chain(&self.snapshot).all(|text| is_word(text))
    }
}

fn is_word(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub files: u64,
    pub bytes: u64,
    /// What is durable in the pool.
    pub done_bytes: u64,
    pub bytes_per_second: u64,
    /// What the worker that last reported has copied for the parts that it has not finished.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub unfinished_bytes: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Progress {
    /// What has been copied, whether or not it is durable yet.
    pub fn copied_bytes(&self) -> u64 {
        self.done_bytes.saturating_add(self.unfinished_bytes).min(self.bytes)
    }
}

/// One reader of a Dataset: its owner, or another that it is shared with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub name: String,
    pub policy: Policy,
    /// The digest of the revision that its pods get.
    pub revision: Option<String>,
    /// Since when new mounts wait: the revision is about to change, or the grant has ended.
    pub closed_s: Option<u64>,
}

impl Claim {
    /// Whether it has the revision, or asks for it.
    fn names(&self, revision: &Revision) -> bool {
        self.revision.iter().chain(&self.policy.revision).any(|start| revision.digest.starts_with(start))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// The start of the digest of the revision to use in place of the newest.
    pub revision: Option<String>,
    /// The `node_key` of each client node that should keep a copy. Names would make the record too large.
    pub warm_nodes: Vec<u64>,
    pub pinned: bool,
    pub priority: i32,
    pub bytes_per_second: Option<u64>,
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub standing: Standing,
}

/// How a claim's staged copies stand against those of other teams.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub team: String,
    /// It takes room from another team's warm copies only if they have less of this.
    pub precedence: i32,
    /// The most of each node's cache that all of the team's claims may have.
    pub cache_bytes: Option<u64>,
}

pub fn node_key(node: &str) -> u64 {
    crate::inode::cookie(node.as_bytes())
}

impl DatasetState {
    /// The revision whose digest starts with `wanted`, or the newest if none is wanted.
    pub fn revision(&self, wanted: Option<&str>) -> Option<&Revision> {
        self.revisions.iter().find(|revision| revision.digest.starts_with(wanted.unwrap_or_default()))
    }

    pub fn claim(&self, name: &str) -> Option<&Claim> {
        self.claims.iter().find(|claim| claim.name == name)
    }

    /// What the claim's pods get now.
    pub fn served(&self, claim: &Claim) -> Option<&Revision> {
        self.revision(Some(claim.revision.as_deref()?))
    }

    pub fn has_imported(&self, run: &str) -> bool {
        self.imported.as_ref().is_some_and(|(last, _)| last == run)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wanted_room_falls_with_a_removed_revision_and_does_not_rise_with_the_import() {
        let room = WantedRoom { stored_bytes: 100, more_bytes: 30 };
        assert_eq!([40, 100, 120].map(|stored| room.quota_bytes(stored)), [70, 130, 130]);
    }
}
