//! Becoming a volume's owner, and checking afterwards that the engine has kept what this owner committed.

use millrace_core::{ids::PoolId, record};
use millrace_engine::{Batch, decode};
use millrace_protocol::{
    error::{Error, Result},
    view::NodeReport,
    volume::{Volume, VolumeInfo},
};

use super::Owner;
use crate::{
    keys,
    membership::MembershipId,
    namespace::{
        Namespace,
        territory::Territory,
        transaction::{Fence, Sequence, Transaction},
    },
    records::OwnerRecord,
};

impl Owner {
    /// Fences any earlier owner, and loads the volume. It fails with `NotOwner` if another live node owns it.
    pub(super) async fn take_over(&self, node: MembershipId) -> Result<Namespace> {
        let engine = &self.catalog.engine;
        let key = keys::owner(self.volume, self.part);
        let volume_value = engine.get(&keys::volume(self.volume)).await?;
        let old = engine.get(&key).await?;
        let volume =
            decode::<Volume>(volume_value.as_deref())?.filter(Volume::exists).ok_or(Error::NoSuchVolume)?;
        if self.part >= volume.division.parts {
            return Err(Error::Divided(Box::new(volume.division)));
        }
        let previous = decode::<OwnerRecord>(old.as_deref())?;
        if let Some(previous) = &previous
            && previous.node != node
        {
            if let Some(alive) = engine.record::<NodeReport>(&previous.node.key()).await? {
                return Err(Error::NotOwner(alive.metadata));
            }
            self.grants.lock().inherit();
        } else if previous.is_none() && !self.grants.lock().is_empty() {
            // The volume has been restored or undeleted, so what this server granted may no longer be true.
            self.grants.lock().inherit();
        }

        self.grants.lock().enter_generation(volume.division.generation);

        let owner_epoch = previous.map_or(1, |previous| previous.owner_epoch + 1);
        let ownership = OwnerRecord { node, owner_epoch };
        let mut batch = Batch::default();
        batch
            .guard(key.clone(), old)
            .guard(keys::volume(self.volume), volume_value)
            .guard(keys::HALT.to_vec(), None)
            .put(key.clone(), &ownership);
        if !engine.commit(batch).await? {
            return Err(Error::Unavailable("the volume changed hands".into()));
        }
        tracing::debug!(volume = %self.volume, epoch = owner_epoch, "took a volume");

        let sequence_key = keys::namespace(self.volume).sequence(self.part);
        let sequence = Sequence { committed: engine.record(&sequence_key).await?, key: sequence_key };
        let fence = Fence { key, value: record::stored(&ownership) };
        let territory = Territory { division: volume.division.clone(), part: self.part };
        let layers = self.catalog.layers(self.volume).await?;
        let transaction = Transaction::new(engine.clone(), layers, fence, sequence, territory);
        Namespace::load(transaction, self.catalog.clone(), volume, self.grants.clone(), self.session_timeout)
            .await
    }

    /// Halts the pool if the engine has fewer of the volume's batches than it has acknowledged to this owner.
    pub(super) async fn halt_if_commits_are_lost(&self, pool: PoolId, sequence: &Sequence) -> Result<()> {
        if self.catalog.engine.record::<u64>(&sequence.key).await? >= sequence.committed {
            return Ok(());
        }
        match self.catalog.volume(self.volume).await {
            Ok(VolumeInfo { volume, .. }) => {
                let cause = format!("the metadata has lost changes to the volume {}", volume.spec.name);
                self.catalog.halt(pool, &cause).await
            }
            Err(Error::NoSuchVolume) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
