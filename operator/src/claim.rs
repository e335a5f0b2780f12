//! Provisions and expands claims, by calling the Controller service as the upstream sidecars would.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use csi_proto::v1::{
    CapacityRange, ControllerExpandVolumeRequest, CreateVolumeRequest, DeleteVolumeRequest, VolumeCapability,
    VolumeContentSource,
    controller_server::Controller,
    volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume, access_mode::Mode},
    volume_content_source,
};
use k8s_openapi::{
    api::{
        core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec},
        storage::v1::StorageClass,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
    runtime::{controller::Action, events::EventType},
};
use millrace_core::size;
use millrace_csi::{DRIVER_NAME, handle::Handle};
use serde_json::json;
use tonic::Request;

use crate::{
    Context,
    volume::{FINALIZER, PROVISIONED_BY, handle_of},
};

/// Kubernetes sets this when the claim is ready to be provisioned, in either binding mode.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";

/// On a claim from before its volume is made until a PersistentVolume names that, so that the volume is never stranded.
const PROVISIONING: &str = "millrace.dev/provisioning";

fn volume_name(claim: &PersistentVolumeClaim) -> String {
    format!("pvc-{}", claim.uid().unwrap_or_default())
}

fn is_provisioning(claim: &PersistentVolumeClaim) -> bool {
    claim.finalizers().iter().any(|name| name == PROVISIONING)
}

async fn set_provisioning(claim: &PersistentVolumeClaim, context: &Context, is_wanted: bool) -> Result<()> {
    let field = if is_wanted { "finalizers" } else { "$deleteFromPrimitiveList/finalizers" };
    let patch = json!({"metadata": {"uid": claim.uid(), field: [PROVISIONING]}});
    let claims = Api::<PersistentVolumeClaim>::namespaced(
        context.kubernetes.client.clone(),
        &claim.namespace().unwrap_or_default(),
    );
    Ok(claims.patch(&claim.name_any(), &PatchParams::default(), &Patch::Strategic(patch)).await.map(drop)?)
}

/// For a claim that has been deleted or bound meanwhile: deletes any volume that was made for it and never published.
async fn end_provisioning(claim: &PersistentVolumeClaim, context: &Context) -> Result<()> {
    let name = volume_name(claim);
    let client = &context.kubernetes.client;
    if Api::<PersistentVolume>::all(client.clone()).get_opt(&name).await?.is_none() {
        let class =
            claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref()).unwrap_or_default();
        let class = Api::<StorageClass>::all(client.clone()).get_opt(class).await?;
        let named = class.and_then(|class| class.parameters?.remove("cluster"));
        for cluster in context.pools.clusters.state() {
            let has_served = cluster.status.as_ref().is_some_and(|status| status.pool_id.is_some());
            if has_served && named.as_ref().is_none_or(|named| *named == cluster.name_any()) {
                let volume_id = Handle { cluster: cluster.name_any(), name: name.clone() }.to_string();
                context
                    .csi
                    .delete_volume(Request::new(DeleteVolumeRequest { volume_id }))
                    .await
                    .map_err(refusal)?;
            }
        }
    }
    set_provisioning(claim, context, false).await
}

pub async fn reconcile(claim: Arc<PersistentVolumeClaim>, context: Arc<Context>) -> Result<Action> {
    let spec = claim.spec.clone().unwrap_or_default();
    let is_bound = spec.volume_name.as_ref().is_some_and(|name| !name.is_empty());
    if is_provisioning(&claim) && (is_bound || claim.metadata.deletion_timestamp.is_some()) {
        end_provisioning(&claim, &context).await?;
    }
    let (reason, outcome) = match spec.volume_name.as_deref() {
        _ if claim.metadata.deletion_timestamp.is_some() => return Ok(Action::await_change()),
        None | Some("") if claim.annotations().get(PROVISIONER).is_some_and(|name| name == DRIVER_NAME) => {
            ("ProvisioningFailed", provision(&claim, &spec, &context).await)
        }
        None | Some("") => return Ok(Action::await_change()),
        Some(volume) => ("VolumeResizeFailed", expand(&claim, &spec, volume, &context).await),
    };
    if let Err(error) = &outcome {
        context.kubernetes.event(&*claim, EventType::Warning, reason, &format!("{error:#}")).await;
    }
    outcome.map(|()| Action::await_change())
}

fn requested(spec: &PersistentVolumeClaimSpec) -> Result<(&Quantity, CapacityRange)> {
    let quantity = spec
        .resources
        .as_ref()
        .and_then(|resources| resources.requests.as_ref()?.get("storage"))
        .context("the claim asks for no storage")?;
    Ok((quantity, CapacityRange { required_bytes: size::parse(&quantity.0)?.try_into()?, limit_bytes: 0 }))
}

pub fn refusal(status: tonic::Status) -> anyhow::Error {
    anyhow::anyhow!(status.message().to_owned())
}

fn create_request(
    name: &str,
    spec: &PersistentVolumeClaimSpec,
    class: &StorageClass,
) -> Result<CreateVolumeRequest> {
    anyhow::ensure!(
        spec.selector.is_none(),
        "a claim with a selector cannot be provisioned: remove spec.selector"
    );
    let access_type = match spec.volume_mode.as_deref() {
        Some("Block") => AccessType::Block(BlockVolume {}),
        _ => AccessType::Mount(MountVolume {
            mount_flags: class.mount_options.clone().unwrap_or_default(),
            ..MountVolume::default()
        }),
    };
    let capability = |name: &String| {
        let mode = match name.as_str() {
            "ReadWriteOnce" => Mode::SingleNodeMultiWriter,
            "ReadWriteOncePod" => Mode::SingleNodeSingleWriter,
            "ReadOnlyMany" => Mode::MultiNodeReaderOnly,
            "ReadWriteMany" => Mode::MultiNodeMultiWriter,
            _ => Mode::Unknown,
        };
        VolumeCapability {
            access_mode: Some(AccessMode { mode: mode.into() }),
            access_type: Some(access_type.clone()),
        }
    };
    let attributes_class = spec.volume_attributes_class_name.iter().filter(|name| !name.is_empty());
    Ok(CreateVolumeRequest {
        name: name.into(),
        capacity_range: Some(requested(spec)?.1),
        volume_capabilities: spec.access_modes.iter().flatten().map(capability).collect(),
        parameters: class.parameters.clone().unwrap_or_default().into_iter().collect(),
        volume_content_source: None,
        mutable_parameters: attributes_class.map(|name| ("class".into(), name.clone())).collect(),
    })
}

/// The volume of the claim that this one is to be a clone of, if it names one.
async fn content_source(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    client: &Client,
) -> Result<Option<VolumeContentSource>> {
    // The API server copies dataSource here.
    let Some(source) = &spec.data_source_ref else { return Ok(None) };
    let name = &source.name;
    let namespace = claim.namespace().unwrap_or_default();
    anyhow::ensure!(
        source.kind == "PersistentVolumeClaim"
            && source.api_group.as_deref().unwrap_or_default().is_empty()
            && source.namespace.as_ref().is_none_or(|other| *other == namespace),
        "dataSource must be a claim of this namespace; a VolumeSnapshot needs the chart's sidecars.enabled and sidecars.snapshots"
    );
    let found = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &namespace).get_opt(name).await?;
    let found = found.with_context(|| format!("the dataSource {name} does not exist"))?;
    let unbound = || format!("the dataSource {name} is not bound yet");
    let volume = found.spec.as_ref().and_then(|spec| spec.volume_name.as_ref()).with_context(unbound)?;
    let volume = Api::<PersistentVolume>::all(client.clone()).get(volume).await?;
    // Any claim can name any volume, but only the one that it is bound to may read it.
    anyhow::ensure!(
        volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()?.uid.clone()) == found.uid(),
        unbound()
    );
    let volume_id = handle_of(&volume).with_context(|| {
        format!("the dataSource {name} is not a Millrace volume: copy its files, or make a Dataset of it")
    })?;
    Ok(Some(VolumeContentSource {
        r#type: Some(volume_content_source::Type::Volume(volume_content_source::VolumeSource { volume_id })),
    }))
}

async fn provision(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    context: &Context,
) -> Result<()> {
    let client = &context.kubernetes.client;
    let name = volume_name(claim);
    let volumes = Api::<PersistentVolume>::all(client.clone());
    if volumes.get_opt(&name).await?.is_some() {
        return Ok(());
    }
    let class = Api::<StorageClass>::all(client.clone())
        .get(spec.storage_class_name.as_deref().context("the claim has no storageClassName")?)
        .await?;
    let volume_content_source = content_source(claim, spec, client).await?;
    let request = CreateVolumeRequest { volume_content_source, ..create_request(&name, spec, &class)? };
    if !is_provisioning(claim) {
        set_provisioning(claim, context, true).await?;
    }
    let created = context.csi.create_volume(Request::new(request)).await.map_err(refusal)?;
    let handle = created.into_inner().volume.context("no volume was returned")?.volume_id;
    let volume = json!({
        "metadata": {"name": name, "annotations": {PROVISIONED_BY: DRIVER_NAME}, "finalizers": [FINALIZER]},
        "spec": {
            "accessModes": spec.access_modes, "capacity": {"storage": requested(spec)?.0}, "claimRef": claim.object_ref(&()),
            "storageClassName": class.name_any(), "mountOptions": class.mount_options, "persistentVolumeReclaimPolicy": class.reclaim_policy,
            "csi": {"driver": DRIVER_NAME, "volumeHandle": handle},
        },
    });
    volumes.create(&PostParams::default(), &serde_json::from_value(volume)?).await?;
    context
        .kubernetes
        .event(claim, EventType::Normal, "ProvisioningSucceeded", &format!("made the volume {handle}"))
        .await;
    Ok(())
}

async fn expand(
    claim: &PersistentVolumeClaim,
    spec: &PersistentVolumeClaimSpec,
    volume: &str,
    context: &Context,
) -> Result<()> {
    let current = claim
        .status
        .as_ref()
        .and_then(|status| size::parse(&status.capacity.as_ref()?.get("storage")?.0).ok());
    let Some((quantity, range)) = requested(spec)
        .ok()
        .filter(|(_, range)| current.is_some_and(|bytes| bytes < range.required_bytes as u64))
    else {
        return Ok(());
    };
    let client = &context.kubernetes.client;
    let volumes = Api::<PersistentVolume>::all(client.clone());
    let Some(volume_id) = volumes.get_opt(volume).await?.as_ref().and_then(handle_of) else { return Ok(()) };
    context
        .csi
        .controller_expand_volume(Request::new(ControllerExpandVolumeRequest {
            volume_id,
            capacity_range: Some(range),
        }))
        .await
        .map_err(refusal)?;
    let capacity = json!({"capacity": {"storage": quantity}});
    let parameters = PatchParams::default();
    volumes.patch(volume, &parameters, &Patch::Merge(json!({"spec": capacity}))).await?;
    let claims =
        Api::<PersistentVolumeClaim>::namespaced(client.clone(), &claim.namespace().unwrap_or_default());
    claims.patch_status(&claim.name_any(), &parameters, &Patch::Merge(json!({"status": capacity}))).await?;
    context
        .kubernetes
        .event(
            claim,
            EventType::Normal,
            "VolumeResizeSuccessful",
            &format!("the volume now holds {}", quantity.0),
        )
        .await;
    Ok(())
}
