//! The claim of a SharedVolume, and the PersistentVolume that it binds to.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{ResourceExt, api::ObjectMeta};
use millrace_crds::grant::SharedVolume;
use millrace_csi::handle::Handle;

use crate::{
    context::Context,
    kube::{
        build::{owned_by, text_map},
        conditions::{Reason, Verdict},
        reserved::Reserved,
        volumes,
    },
};

/// The label, with the SharedVolume's UID, of its claim and its PersistentVolume.
const UID_LABEL: &str = "millrace.dev/shared-volume-uid";

pub fn guest_name(shared: &SharedVolume) -> String {
    format!("shared-{}", shared.uid().unwrap_or_default())
}

#[derive(Default)]
pub struct Claims {
    /// The names of the PersistentVolumes that were bound at the last sweep.
    bound: HashSet<String>,
}

impl Claims {
    /// Deletes the PersistentVolumes whose claims have gone. They have no data of their own.
    pub async fn sweep(&mut self, context: &Context) {
        self.bound.clear();
        for volume in context.volumes.state().iter().filter(|volume| volume.labels().contains_key(UID_LABEL))
        {
            if volumes::is_released(volume) {
                let _ = context.kubernetes.delete::<PersistentVolume>(volume).await;
            } else if volumes::phase(volume) == Some("Bound") {
                self.bound.insert(volume.name_any());
            }
        }
    }

    /// Makes the claim and its PersistentVolume, unless they are bound.
    pub async fn keep(
        &self,
        context: &Context,
        shared: &SharedVolume,
        cluster: &str,
        is_writable: bool,
    ) -> Verdict {
        let name = guest_name(shared);
        if self.bound.contains(&name) {
            let access = if is_writable { "read and write" } else { "read" };
            return Ok(
                Reason::Granted.with(format!("pods can {access} it through the claim {}", shared.name_any()))
            );
        }

        let metadata = ObjectMeta {
            name: Some(shared.name_any()),
            namespace: shared.namespace(),
            labels: Some(text_map([(UID_LABEL, &shared.uid().unwrap_or_default())])),
            owner_references: Some(vec![owned_by(shared)]),
            ..ObjectMeta::default()
        };
        // Whether it can be written is the grant's to say, and can change.
        let reserved = Reserved { metadata, is_read_only: false };
        let claim = context.kubernetes.ensure(reserved.claim()).await?;
        let volume = reserved.volume(&claim, Handle { cluster: cluster.into(), name }, 0);
        volumes::publish(&context.kubernetes, volume).await?;
        Err(Reason::Binding.with("the claim is not bound yet"))
    }
}
