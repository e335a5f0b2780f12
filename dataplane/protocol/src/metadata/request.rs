//! The requests that any metadata server answers.

use std::collections::BTreeSet;

use millrace_core::{
    crowd::Sender,
    ids::{BlobId, PoolId, TargetId, VolumeId},
    layout::Protection,
};
use serde::{Deserialize, Serialize};

use super::call::Call;
use crate::{
    dataset::{DatasetUpdate, cache_report::CacheReport},
    lease::Lease,
    picture::{Question, Scope},
    teams::TeamLimits,
    volume::{Guest, Label, Modification, Rates, VolumeSpec},
};

/// A message to a metadata server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Asks for news of the keys that describe the pool.
    Follow(Scope, Question),
    /// Makes sure that the pool has groups of this protection.
    Cover(Protection),
    /// Returns the existing volume if it has the same spec.
    CreateVolume {
        spec: VolumeSpec,
        quota_bytes: Option<u64>,
    },
    FindVolume(String),
    GetVolume(VolumeId),
    ListVolumes,
    /// Moves a volume to the trash.
    DeleteVolume(VolumeId),
    ListTrash,
    UndeleteVolume {
        volume: VolumeId,
        name: String,
    },
    /// Deletes a volume that is in the trash, for good.
    PurgeVolume(VolumeId),
    LabelVolume(VolumeId, Label),
    ModifyVolume(VolumeId, Modification),
    /// The snapshots that were taken of a volume, and that are not in the trash.
    ListSnapshots(VolumeId),
    /// Keeps a snapshot from being deleted until this time, in seconds since the Unix epoch.
    LockSnapshot(VolumeId, u64),
    /// How many bytes these snapshots have, counting once what they share. A volume among them stands for a snapshot
    /// of it that is taken now.
    MeasureSnapshots(Vec<VolumeId>),
    /// The volumes to which the blobs of this one were written.
    ListBlobSources(VolumeId),
    /// The folder at a path from a volume's root. No symbolic link is followed.
    FindFolder(VolumeId, String),
    /// A volume is to have exactly these guests.
    SetGuests(VolumeId, Vec<Guest>),
    /// The volume that has a guest of this name.
    FindHost(String),
    SetTeamLimits(TeamLimits),
    /// Says how much a mount of a limited team has been using, and asks for its rate share. One server answers for each
    /// team.
    TeamDemand {
        team: String,
        /// A number that tells the team's mounts apart.
        mount: u64,
        demand: Rates,
    },
    /// Gives a Dataset's volume to the Dataset whose own is called `name`.
    AdoptDataset {
        volume: VolumeId,
        name: String,
    },
    UpdateDataset(VolumeId, DatasetUpdate),
    /// `lease` is what the last report returned.
    ReportCache {
        report: CacheReport,
        lease: Option<Lease>,
    },
    /// Exactly these targets are to be drained.
    SetDraining(BTreeSet<TargetId>),
    /// Exactly these nodes are about to be removed.
    SetLeaving(BTreeSet<String>),
    /// Asks for a backup of metadata, and returns its serial number.
    BackUp,
    /// Returns once the backups of this pool have every change that has been committed.
    Secure(PoolId),
    /// Lets drives set aside, and later delete, the shards that restored metadata does not know.
    Reclaim,
    /// A range of an archived blob's object. Only storage nodes can reach the archive.
    ReadArchive {
        blob: BlobId,
        offset: u64,
        len: u32,
    },
    /// For the owner of a volume that is not split, or about the whole of one that is.
    Namespace(VolumeId, Call),
    /// For the owner of one part of a split volume.
    Part(Part, Call),
    /// One of those two, which counts towards its team's use of the server.
    FromTeam {
        sender: Sender,
        volume: VolumeId,
        part: Option<Part>,
        call: Call,
    },
}

impl Request {
    /// A call for the owner of a part, if one is given, and otherwise of the volume.
    pub fn to_owner(volume: VolumeId, part: Option<Part>, call: Call) -> Self {
        match part {
            Some(part) => Self::Part(part, call),
            None => Self::Namespace(volume, call),
        }
    }
}

/// One part of a volume, as one generation of its division has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub volume: VolumeId,
    pub generation: u32,
    pub index: u8,
}
