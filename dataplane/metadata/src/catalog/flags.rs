//! Flags: watched keys which say that a long list, which is not watched, may have entries.
//!
//! Whoever adds an entry gives the flag a new value in the same batch. A flag is lowered only if it has kept its value
//! since before its list was seen to be empty. A list that has entries therefore always has its flag.

use millrace_core::{ids::TargetId, layout::Protection};
use millrace_engine::{Batch, Key};
use millrace_protocol::error::Result;

use super::Catalog;
use crate::keys;

#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// The target's list of repairs.
    Incomplete(TargetId),
    /// The volumes and the narrow blobs that have the protection.
    InUse(Protection),
}

impl Flag {
    pub fn key(self) -> Key {
        match self {
            Self::Incomplete(target) => keys::incomplete(target),
            Self::InUse(protection) => keys::in_use(protection),
        }
    }

    fn list(self) -> Key {
        match self {
            Self::Incomplete(target) => keys::repairs(target),
            Self::InUse(protection) => keys::users_of(protection),
        }
    }

    pub fn new_value() -> u64 {
        fastrand::u64(..)
    }

    pub fn raise(self, batch: &mut Batch) {
        batch.put(self.key(), &Self::new_value());
    }
}

impl Catalog {
    pub(super) async fn has_entries(&self, flag: Flag) -> Result<bool> {
        Ok(!self.engine.scan(keys::under(&flag.list()), 1).await?.is_empty())
    }

    /// Lowers a flag if its list is empty.
    pub(super) async fn lower(&self, flag: Flag) -> Result<()> {
        let value = self.engine.get(&flag.key()).await?;
        if value.is_some() && !self.has_entries(flag).await? {
            let mut batch = Batch::default();
            batch.guard(flag.key(), value).delete(flag.key());
            self.engine.commit(batch).await?;
        }
        Ok(())
    }

    /// Stops counting the protections that have lost their last user. The pool's first always counts.
    pub async fn retire_protections(&self) -> Result<()> {
        for protection in self.known_view()?.protections_in_use().iter().skip(1) {
            self.lower(Flag::InUse(*protection)).await?;
        }
        Ok(())
    }
}
