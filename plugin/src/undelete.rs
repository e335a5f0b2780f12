//! Bringing a volume back from the trash, together with a PersistentVolume and a claim for it.
//!
//! What can be checked is checked before the volume leaves the trash. If the objects then cannot be made, the volume
//! stays back, and the error says how to write them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::{
    api::core::v1::{
        CSIPersistentVolumeSource, Namespace, ObjectReference, PersistentVolume, PersistentVolumeClaim,
        PersistentVolumeClaimSpec, PersistentVolumeSpec, VolumeResourceRequirements,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::api::{ObjectMeta, PostParams};
use millrace_admin::trash::{Entry, Selector};
use millrace_csi::{DRIVER_NAME, handle::Handle};

use crate::{
    cluster::{Cluster, full_name},
    volumes::find_in_trash,
};

/// A claim must ask for a size, and a volume need not have one.
const SMALLEST_CLAIM_BYTES: u64 = 1 << 30;
const ACCESS_MODE: &str = "ReadWriteMany";

/// What to bring back, and as what.
pub struct Undelete<'a> {
    pub selector: Selector<'a>,
    /// A new name for the volume, if its own has been taken.
    pub new_name: Option<&'a str>,
    /// The claim to make, as NAMESPACE/NAME, in place of the one that had the volume.
    pub claim: Option<&'a str>,
}

/// A PersistentVolume and a claim that are bound to each other from the start.
struct Objects<'a> {
    handle: Handle,
    persistent_volume_name: String,
    namespace: &'a str,
    claim_name: &'a str,
    bytes: u64,
}

impl Objects<'_> {
    fn size(&self) -> BTreeMap<String, Quantity> {
        [("storage".into(), Quantity(self.bytes.to_string()))].into()
    }

    fn persistent_volume(&self) -> PersistentVolume {
        let metadata = ObjectMeta {
            name: Some(self.persistent_volume_name.clone()),
            // Only with this is the volume deleted along with its claim.
            annotations: Some([("pv.kubernetes.io/provisioned-by".into(), DRIVER_NAME.into())].into()),
            ..ObjectMeta::default()
        };
        let spec = PersistentVolumeSpec {
            access_modes: Some(vec![ACCESS_MODE.into()]),
            capacity: Some(self.size()),
            storage_class_name: Some(self.handle.cluster.clone()),
            persistent_volume_reclaim_policy: Some("Delete".into()),
            claim_ref: Some(ObjectReference {
                namespace: Some(self.namespace.into()),
                name: Some(self.claim_name.into()),
                ..ObjectReference::default()
            }),
            csi: Some(CSIPersistentVolumeSource {
                driver: DRIVER_NAME.into(),
                volume_handle: self.handle.to_string(),
                ..CSIPersistentVolumeSource::default()
            }),
            ..PersistentVolumeSpec::default()
        };
        PersistentVolume { metadata, spec: Some(spec), status: None }
    }

    fn claim(&self) -> PersistentVolumeClaim {
        let metadata = ObjectMeta {
            namespace: Some(self.namespace.into()),
            name: Some(self.claim_name.into()),
            ..ObjectMeta::default()
        };
        let spec = PersistentVolumeClaimSpec {
            access_modes: Some(vec![ACCESS_MODE.into()]),
            resources: Some(VolumeResourceRequirements { requests: Some(self.size()), limits: None }),
            storage_class_name: Some(self.handle.cluster.clone()),
            volume_name: Some(self.persistent_volume_name.clone()),
            ..PersistentVolumeClaimSpec::default()
        };
        PersistentVolumeClaim { metadata, spec: Some(spec), status: None }
    }

    async fn create(&self, cluster: &Cluster, say: impl Fn(&str) -> Result<()>) -> Result<()> {
        let options = PostParams::default();
        cluster.send(cluster.all().create(&options, &self.persistent_volume())).await?;
        let said = say(&format!("persistentvolume/{} created\n", self.persistent_volume_name));
        cluster.send(cluster.in_namespace(self.namespace).create(&options, &self.claim())).await?;
        said.and(say(&format!("persistentvolumeclaim/{} created\n", self.claim_name)))
    }
}

/// Fails unless a claim of this NAMESPACE/NAME could be made.
async fn ensure_free(cluster: &Cluster, claim: &str) -> Result<()> {
    let claims = cluster.list(cluster.all::<PersistentVolumeClaim>()).await?;
    ensure!(
        claims.iter().all(|other| full_name(other) != claim),
        "the claim {claim} exists: give another with --claim NAMESPACE/NAME"
    );
    let namespace = claim.split('/').next().unwrap_or_default();
    cluster
        .get(cluster.all::<Namespace>(), namespace)
        .await
        .context("make the claim's namespace, or give --claim NAMESPACE/NAME")?;
    Ok(())
}

impl Undelete<'_> {
    /// The claim to make for an entry that comes back as `name`, if it is to have one.
    fn claim_for<'a>(&'a self, entry: &'a Entry, name: &str) -> Result<Option<&'a str>> {
        if entry.is_dataset || entry.status.snapshot_of.is_some() {
            ensure!(self.claim.is_none(), "a Dataset or a snapshot cannot be claimed: leave --claim out");
            return Ok(None);
        }
        let claim = self.claim.or(entry.status.claim.as_deref());
        ensure!(
            claim.is_some() || !name.starts_with("pvc-"),
            "its claim is not known: give --claim NAMESPACE/NAME"
        );
        Ok(claim)
    }

    async fn undelete_in_pool(&self, cluster: &Cluster, entry: &Entry) -> Result<()> {
        let id = format!("--id={}", entry.id.0);
        let new_name = self.new_name.map(|name| format!("--as={name}"));
        let mut arguments = vec!["undelete", &id];
        if let Some(new_name) = &new_name {
            arguments.push(new_name);
        }
        arguments.extend(["--", &entry.status.name]);
        cluster.forward("volume", &arguments).await
    }

    /// Brings the entry back. `say` is given each line for the user.
    pub async fn run(&self, cluster: &Cluster, say: impl Fn(&str) -> Result<()>) -> Result<()> {
        let entry = find_in_trash(cluster, self.selector).await?;
        let name = self.new_name.unwrap_or(&entry.status.name);
        let claim = self.claim_for(&entry, name)?;
        if let Some(claim) = claim {
            ensure_free(cluster, claim).await?;
        }

        self.undelete_in_pool(cluster, &entry).await?;
        if entry.is_dataset {
            return say(&format!(
                "apply its Dataset again; if that does not adopt it, run `kubectl millrace dataset adopt \
                 {name} NAMESPACE/NAME`\n"
            ));
        }

        let Some((namespace, claim_name)) = claim.and_then(|claim| claim.split_once('/')) else {
            return Ok(());
        };
        let storage_cluster = cluster.storage_pods().await?.storage_cluster;
        let objects = Objects {
            persistent_volume_name: format!("undeleted-{storage_cluster}-{}", entry.id.0),
            handle: Handle { cluster: storage_cluster, name: name.into() },
            namespace,
            claim_name,
            bytes: entry.status.quota_bytes.unwrap_or(entry.status.used_bytes.max(SMALLEST_CLAIM_BYTES)),
        };
        objects.create(cluster, say).await.with_context(|| {
            let handle = &objects.handle;
            format!(
                "the volume is back, but has no claim: write a PersistentVolume with the volumeHandle \
                 {handle}"
            )
        })
    }
}
