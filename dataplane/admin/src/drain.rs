//! Choosing which of a local pool's drives to drain. In Kubernetes, the operator chooses.
//!
//! The catalog takes the whole set of draining targets at once, so each change starts from the set in the pool map.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use millrace_core::ids::TargetId;
use millrace_protocol::view::PoolView;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is not one of the pool's drives: `millrace status` lists them", .0.display())]
    NoSuchDrive(PathBuf),
    #[error("{} is not working, so it cannot take shards: see `millrace status`", .0.display())]
    NotWorking(PathBuf),
    #[error("a stripe needs {width} drives, and {left} would be left: first add one, by raising --drives")]
    TooFewLeft { width: usize, left: usize },
}

/// One of the pool's drives, as a user named it.
pub struct Drive<'a> {
    pub target: TargetId,
    path: &'a Path,
    view: &'a PoolView,
}

impl<'a> Drive<'a> {
    /// Finds the drive at `path`, which may be relative or go through links. If several targets have had that path, it
    /// is the latest.
    pub fn find(view: &'a PoolView, path: &'a Path) -> Result<Self, Error> {
        let spellings = [Ok(path.to_owned()), path.canonicalize(), std::path::absolute(path)];
        let is_named = |candidate: &str| spellings.iter().flatten().any(|path| path == Path::new(candidate));
        let target = view.map.targets.iter().rfind(|target| is_named(&target.path));
        let target = target.ok_or_else(|| Error::NoSuchDrive(path.into()))?.id;
        Ok(Self { target, path, view })
    }

    fn draining(&self) -> BTreeSet<TargetId> {
        self.view.map.targets.iter().filter(|target| target.draining).map(|target| target.id).collect()
    }

    /// The targets to drain once this one has joined them. It fails if the rest could not take the widest stripe.
    pub fn start_drain(&self) -> Result<BTreeSet<TargetId>, Error> {
        let mut draining = self.draining();
        draining.insert(self.target);

        let map = &self.view.map;
        let stays = |target: TargetId| self.view.served(target).is_some() && !draining.contains(&target);
        let left = map.targets.iter().filter(|target| stays(target.id)).count();
        let width =
            map.protections().iter().map(|protection| usize::from(protection.width())).max().unwrap_or(0);
        if left < width {
            return Err(Error::TooFewLeft { width, left });
        }
        Ok(draining)
    }

    /// The targets to drain once this one takes shards again.
    pub fn undo_drain(&self) -> Result<BTreeSet<TargetId>, Error> {
        if self.view.served(self.target).is_none() {
            return Err(Error::NotWorking(self.path.into()));
        }
        let mut draining = self.draining();
        draining.remove(&self.target);
        Ok(draining)
    }
}
