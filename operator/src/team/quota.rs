//! Letting a namespace's Datasets and snapshots grow only as far as its ResourceQuota has room.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, ResourceQuota};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams, Preconditions},
    runtime::reflector::Store,
};
use millrace_admin::{
    accounts::{Holdings, by_team},
    connection::MetadataClient,
};
use millrace_core::size;
use millrace_protocol::volume::{Label, Volume, VolumeCopy, VolumeInfo, VolumeSpec};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::ledger::{self, Room};
use crate::kube::{cache::cache, is_deleted};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kubernetes(#[from] kube::Error),
    #[error(transparent)]
    Metadata(#[from] millrace_protocol::error::Error),
    #[error(transparent)]
    Exceeded(#[from] Shortfall),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{what} needs {}, which is {} more than the ResourceQuota {quota} has left: delete claims, Datasets or snapshots, \
     or ask for more",
    size::display(*needed_bytes),
    size::display(*lacking_bytes)
)]
pub struct Shortfall {
    what: &'static str,
    quota: String,
    needed_bytes: u64,
    lacking_bytes: u64,
}

/// A namespace's quotas and claims, straight from the API server.
struct Books {
    quotas: Vec<ResourceQuota>,
    claims: Vec<PersistentVolumeClaim>,
    room: Option<Room>,
}

impl Books {
    /// Fails unless the Datasets and snapshots may grow from one size to another.
    fn check(&self, what: &'static str, from_bytes: u64, to_bytes: u64) -> Result<(), Shortfall> {
        match &self.room {
            Some(room) if to_bytes > room.bytes && to_bytes > from_bytes => Err(Shortfall {
                what,
                quota: room.quota.clone(),
                needed_bytes: to_bytes - from_bytes,
                lacking_bytes: to_bytes - room.bytes,
            }),
            _ => Ok(()),
        }
    }
}

pub struct Quotas {
    client: Client,
    pub(crate) known: Store<ResourceQuota>,
    pub(crate) ledgers: Store<PersistentVolumeClaim>,
    /// A namespace's is locked from when its room is read until that has been used.
    turns: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

async fn holdings_of(metadata: &MetadataClient, namespace: &str) -> Result<Holdings, Error> {
    Ok(by_team(&metadata.volume_records().await?).remove(namespace).unwrap_or_default())
}

fn is_over_quota(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 403 && status.message.contains("exceeded quota"))
}

impl Quotas {
    pub async fn start(client: &Client) -> anyhow::Result<Self> {
        let (known, ledgers) = tokio::try_join!(cache(client, ""), cache(client, ledger::LABEL))?;
        Ok(Self { client: client.clone(), known, ledgers, turns: Mutex::default() })
    }

    /// Whether a quota limits what the namespace stores in a pool.
    pub fn limit(&self, cluster: &str, namespace: &str) -> bool {
        let is_here = |quota: &ResourceQuota| quota.metadata.namespace.as_deref() == Some(namespace);
        self.known.find(|quota| is_here(quota) && ledger::applies(quota, cluster)).is_some()
    }

    async fn take_turn(&self, namespace: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| Arc::strong_count(turn) > 1);
            turns.entry(namespace.into()).or_default().clone()
        };
        turn.lock_owned().await
    }

    fn claims(&self, namespace: &str) -> Api<PersistentVolumeClaim> {
        Api::namespaced(self.client.clone(), namespace)
    }

    async fn books(&self, cluster: &str, namespace: &str) -> kube::Result<Books> {
        let all = ListParams::default();
        let quotas = Api::<ResourceQuota>::namespaced(self.client.clone(), namespace).list(&all).await?.items;
        let claims = self.claims(namespace).list(&all).await?.items;
        Ok(Books { room: ledger::room(&quotas, &claims, cluster), quotas, claims })
    }

    /// Takes a snapshot, if the source's namespace has room for it. One that has been taken already is returned.
    pub async fn take_snapshot(
        &self,
        cluster: &str,
        metadata: &MetadataClient,
        source: &Volume,
        name: String,
        label: Label,
    ) -> Result<VolumeInfo, Error> {
        let namespace =
            label.owner_parts().map(|(namespace, _)| namespace).or(source.team()).map(String::from);
        let mut _turn = None;
        if let Some(namespace) = namespace.filter(|namespace| self.limit(cluster, namespace))
            && metadata.find_volume(&name).await?.is_none()
        {
            _turn = Some(self.take_turn(&namespace).await);
            let mut holdings = holdings_of(metadata, &namespace).await?;
            let now = holdings.measure(metadata).await?.total_bytes();
            holdings.snapshots.push(source.id);
            let then = holdings.measure(metadata).await?.total_bytes();
            self.books(cluster, &namespace).await?.check("the snapshot", now, then)?;
        }
        let spec = VolumeSpec { name, ..source.spec.clone() };
        Ok(metadata
            .copy_volume(source.id, VolumeCopy { spec, quota_bytes: None, is_snapshot: true, label })
            .await?)
    }

    /// Gives a Dataset's volume the quota that it should have: none in a namespace without one, what its import has asked
    /// for if that fits, and otherwise what it stores.
    pub async fn fit_dataset(
        &self,
        cluster: &str,
        metadata: &MetadataClient,
        namespace: &str,
        dataset: &VolumeInfo,
    ) -> Result<(), Error> {
        let VolumeInfo { volume, usage } = dataset;
        let set = async |quota_bytes| {
            if usage.quota_bytes != quota_bytes {
                metadata.set_dataset_quota(volume.id, quota_bytes).await?;
            }
            Ok(())
        };
        if !self.limit(cluster, namespace) {
            return set(None).await;
        }
        let Some(room) = volume.dataset.steps.wanted_room.filter(|_| volume.dataset.requested.is_some())
        else {
            return set(Some(usage.stored_bytes)).await;
        };
        let wanted = room.quota_bytes(usage.stored_bytes);
        if usage.quota_bytes.is_some_and(|quota| quota >= wanted) {
            return Ok(());
        }

        let _turn = self.take_turn(namespace).await;
        let now = holdings_of(metadata, namespace).await?.measure(metadata).await?.total_bytes();
        let more = wanted.saturating_sub(usage.stored_bytes.max(usage.quota_bytes.unwrap_or(0)));
        let verdict =
            self.books(cluster, namespace).await?.check("the import", now, now.saturating_add(more));
        set(Some(if verdict.is_ok() { wanted } else { usage.stored_bytes })).await?;
        Ok(verdict?)
    }

    /// Makes the namespace's ledger ask for so many bytes, as far as there is room. Returns whether it now has them all.
    pub(crate) async fn post(&self, cluster: &str, namespace: &str, bytes: u64) -> kube::Result<bool> {
        let Books { quotas, claims, room } = self.books(cluster, namespace).await?;
        let wanted = room.as_ref().and_then(|room| ledger::wanted(namespace, cluster, &quotas, room, bytes));
        let (current, outdated): (Vec<_>, Vec<_>) =
            claims.iter().filter(|claim| ledger::is_ledger(claim, cluster) && !is_deleted(*claim)).partition(
                |claim| wanted.as_ref().is_some_and(|wanted| wanted.metadata.name == claim.metadata.name),
            );

        // The new one comes first, so that no claim can slip in between. That fails unless both fit.
        let api = self.claims(namespace);
        let created = match wanted.filter(|_| current.is_empty()) {
            Some(new) => api.create(&PostParams::default(), &new).await.map(drop),
            None => Ok(()),
        };
        // After any other refusal, the old one is all that there will be.
        if created.as_ref().is_err_and(|error| !is_over_quota(error)) {
            return created.map(|()| false);
        }
        for old in &outdated {
            let preconditions = Preconditions { uid: old.uid(), resource_version: None };
            api.delete(&old.name_any(), &DeleteParams::default().preconditions(preconditions)).await?;
        }
        match created {
            Err(_) if !outdated.is_empty() => Ok(false),
            created => created.map(|()| room.is_none_or(|room| bytes <= room.bytes)),
        }
    }
}
