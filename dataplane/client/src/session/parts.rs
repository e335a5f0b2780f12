//! The parts of the volume as the session knows them. Each has its own owner, and so its own cache grants and term.
//!
//! A call that was routed by an old division is refused with the new one, and has not been run. The session then starts
//! with empty caches. What its kernel was promised runs out within the term that the new owners wait.

use std::sync::Arc;

use millrace_core::{
    crowd::Sender,
    ids::{InodeId, VolumeId},
};
use millrace_protocol::{
    division::Division,
    metadata::{self, Call, Request},
};
use parking_lot::Mutex;

use super::cache::Cache;

pub struct Part {
    /// `None` if the volume is not split.
    address: Option<metadata::Part>,
    volume: VolumeId,
    pub index: u8,
    pub(super) cache: Mutex<Cache>,
}

impl Part {
    pub(super) fn request(&self, call: Call, sender: Option<Sender>) -> Request {
        let part = self.address.filter(|_| !call.is_for_whole_volume());
        match sender {
            Some(sender) => Request::FromTeam { sender, volume: self.volume, part, call },
            None => Request::to_owner(self.volume, part, call),
        }
    }
}

pub struct Parts {
    pub division: Division,
    pub all: Vec<Arc<Part>>,
}

impl Parts {
    pub(super) fn new(volume: VolumeId, division: Division) -> Arc<Self> {
        let part = |index| {
            let address = division.is_split().then_some(metadata::Part {
                volume,
                generation: division.generation,
                index,
            });
            Arc::new(Part { address, volume, index, cache: Cache::new().into() })
        };
        Arc::new(Self { all: (0..division.parts).map(part).collect(), division })
    }

    /// The part with this index, or else any, which spreads the calls that every part can answer.
    pub(super) fn get(&self, index: Option<u8>) -> &Arc<Part> {
        match index.and_then(|index| self.all.get(usize::from(index))) {
            Some(part) => part,
            None if self.all.len() == 1 => &self.all[0],
            None => &self.all[fastrand::usize(..self.all.len())],
        }
    }

    pub(super) fn home(&self, inode: InodeId) -> &Arc<Part> {
        self.get(Some(self.division.home(inode)))
    }

    pub(super) fn of_name(&self, parent: InodeId, name: &[u8]) -> &Arc<Part> {
        self.get(Some(self.division.part_of_name(parent, name)))
    }
}
