//! Reaching a cluster from outside it. Everything goes through `kubectl`, and so has the user's own rights.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use millrace_csi::{DRIVER_NAME, handle::Handle};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{io::AsyncWriteExt, process::Command, sync::OnceCell};

const TIMEOUT: Duration = Duration::from_secs(60);
const CLUSTER_LABEL: &str = "millrace.dev/cluster";

#[derive(Args)]
#[command(next_help_heading = "In Kubernetes")]
pub struct Kubectl {
    /// The StorageCluster, if there are several
    #[arg(long, value_name = "NAME", conflicts_with = "state")]
    pub cluster: Option<String>,
    /// The kubeconfig context
    #[arg(long, value_name = "NAME", conflicts_with = "state")]
    pub context: Option<String>,
    /// The kubeconfig file
    #[arg(long, value_name = "FILE", conflicts_with = "state")]
    pub kubeconfig: Option<PathBuf>,
    /// Where the chart is installed
    #[arg(long, value_name = "NAME", env = "MILLRACE_NAMESPACE", default_value = "millrace-system")]
    system_namespace: String,
    #[arg(skip)]
    metrics_token: OnceCell<String>,
}

/// One of Millrace's own.
pub struct Pod {
    pub name: String,
    pub node: String,
    pub cluster: String,
    pub is_ready: bool,
    pub is_running: bool,
    /// Why its container waits, or last ended.
    pub trouble: String,
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// The volume that a PersistentVolume names, if that is Millrace's.
fn handle_of(persistent_volume: &Value) -> Option<Handle> {
    let csi = &persistent_volume["spec"]["csi"];
    Handle::parse(csi["volumeHandle"].as_str()?).filter(|_| csi["driver"] == DRIVER_NAME)
}

/// As NAMESPACE/NAME.
pub fn full_name(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), text(&object["metadata"]["name"]))
}

impl Pod {
    fn new(pod: &Value) -> Self {
        let (status, container) = (&pod["status"], &pod["status"]["containerStatuses"][0]);
        let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
        let waiting = &container["state"]["waiting"];
        let troubles = [
            &waiting["message"],
            &waiting["reason"],
            &container["lastState"]["terminated"]["message"],
            &status["phase"],
        ];
        Self {
            name: text(&pod["metadata"]["name"]),
            node: text(&pod["spec"]["nodeName"]),
            cluster: text(&pod["metadata"]["labels"][CLUSTER_LABEL]),
            is_ready: status["conditions"].as_array().is_some_and(|all| all.iter().any(is_ready)),
            is_running: container["state"]["running"].is_object(),
            trouble: troubles
                .into_iter()
                .find_map(Value::as_str)
                .and_then(|text| text.lines().last())
                .unwrap_or_default()
                .into(),
        }
    }
}

impl Kubectl {
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.args(self.context.iter().map(|name| format!("--context={name}")));
        command.args(self.kubeconfig.iter().map(|path| format!("--kubeconfig={}", path.display())));
        command.args(arguments).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// Standard output, if there is any; a command that reports trouble also fails.
    async fn run(&self, arguments: &[&str], limit: Duration) -> Result<String> {
        self.run_with_input(arguments, "", limit).await
    }

    /// The same, with a little text on standard input.
    async fn run_with_input(&self, arguments: &[&str], input: &str, limit: Duration) -> Result<String> {
        let run = async {
            let mut command = self.command(arguments);
            let mut child =
                command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
            if let Some(mut pipe) = child.stdin.take() {
                // If it has exited already, its own complaint says more.
                let _ = pipe.write_all(input.as_bytes()).await;
            }
            child.wait_with_output().await
        };
        let output = tokio::time::timeout(limit, run).await.ok();
        let output = output
            .with_context(|| format!("kubectl {} took over {} s", arguments[0], limit.as_secs()))?
            .context("cannot run kubectl")?;
        let complaints = String::from_utf8_lossy(&output.stderr);
        let complaint = complaints
            .lines()
            .rfind(|line| !line.starts_with("command terminated"))
            .unwrap_or("kubectl failed");
        ensure!(
            output.status.success() || (arguments[0] == "exec" && !output.stdout.is_empty()),
            "{}",
            complaint.trim_start_matches("millrace: ")
        );
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    pub async fn get(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.run(&[&["get", "--output=json"], arguments].concat(), TIMEOUT).await?)?)
    }

    /// Makes the objects of a manifest.
    pub async fn create(&self, manifest: &Value) -> Result<()> {
        let mut child = self
            .command(&["create", "--filename=-"])
            .stdin(Stdio::piped())
            .spawn()
            .context("cannot run kubectl")?;
        if let Some(mut input) = child.stdin.take() {
            input.write_all(manifest.to_string().as_bytes()).await?;
        }
        ensure!(child.wait().await?.success(), "kubectl create failed");
        Ok(())
    }

    pub async fn list(&self, arguments: &[&str]) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(arguments).await?["items"].take())?)
    }

    /// Those of the cluster that was named, or else of all; the ready ones first.
    pub async fn pods(&self, component: &str) -> Result<Vec<Pod>> {
        let namespace = &self.system_namespace;
        let labels = format!("app.kubernetes.io/name=millrace,app.kubernetes.io/component={component}");
        let found = self.list(&["pods", "--namespace", namespace, "--selector", &labels]).await;
        let mut pods: Vec<Pod> = found
            .context("give --state DIR for a local pool, or check your access to Kubernetes")?
            .iter()
            .map(Pod::new)
            .collect();
        let clusters =
            Vec::from_iter(BTreeSet::from_iter(pods.iter().map(|pod| pod.cluster.clone()))).join(", ");
        ensure!(
            !pods.is_empty(),
            "there are no {component} pods in {namespace}: if Millrace is installed elsewhere, give --system-namespace; otherwise `kubectl describe storageclusters` says what they wait for"
        );
        pods.retain(|pod| {
            pod.cluster.is_empty() || self.cluster.as_ref().is_none_or(|name| *name == pod.cluster)
        });
        ensure!(!pods.is_empty(), "check --cluster: those with {component} pods are {clusters}");
        pods.sort_by_key(|pod| (!pod.is_ready, !pod.is_running, pod.node.clone()));
        Ok(pods)
    }

    /// The same, of one cluster.
    pub async fn storage_pods(&self) -> Result<Vec<Pod>> {
        let pods = self.pods("storage").await?;
        let names = BTreeSet::from_iter(pods.iter().map(|pod| &*pod.cluster));
        ensure!(
            names.len() == 1,
            "choose a StorageCluster with --cluster: {}",
            Vec::from_iter(names).join(", ")
        );
        Ok(pods)
    }

    /// Runs `millrace` in a pod, and reads its JSON.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        pod: &Pod,
        arguments: &[&str],
        limit: Duration,
    ) -> Result<T> {
        let exec = [
            "exec",
            "--namespace",
            &self.system_namespace,
            &pod.name,
            "--",
            "millrace",
            arguments[0],
            "--output=json",
        ];
        let answer = self.run(&[&exec, &arguments[1..]].concat(), limit).await?;
        serde_json::from_str(&answer)
            .context("its answer is not understood: use the version of this command that the cluster runs")
    }

    /// The same in the first of a few pods that answers, since a node may have died unnoticed.
    pub async fn ask_any<T: DeserializeOwned>(&self, pods: &[Pod], arguments: &[&str]) -> Result<T> {
        let mut outcome = Err(anyhow!("no storage pod is running"));
        for pod in pods.iter().filter(|pod| pod.is_running).take(3) {
            outcome = self.ask(pod, arguments, TIMEOUT / 3).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Runs `millrace` in a storage pod, with this process's output and no time limit.
    pub async fn forward(&self, arguments: &[&str]) -> Result<()> {
        let pods = self.storage_pods().await?;
        let exec = ["exec", "--namespace", &self.system_namespace, &pods[0].name, "--", "millrace"];
        if !self.command(&[&exec, arguments].concat()).status().await?.success() {
            bail!("{} failed in the pod {}", arguments[0], pods[0].name);
        }
        Ok(())
    }

    async fn read_metrics_token(&self) -> Result<String> {
        let template = "--output=go-template={{.data.token | base64decode}}";
        self.run(
            &["get", "secret/millrace-metrics", "--namespace", &self.system_namespace, template],
            TIMEOUT,
        )
        .await
        .context("cannot read the metrics' token, which takes the Role millrace-observer")
    }

    /// Through the operator's relay, which is the only place that an observer may proxy to.
    pub async fn metrics(&self, pod: &Pod) -> Result<String> {
        let token = self.metrics_token.get_or_try_init(|| self.read_metrics_token()).await?;
        let path = format!(
            "/api/v1/namespaces/{}/services/millrace-relay:http/proxy/pods/{}/metrics",
            self.system_namespace, pod.name
        );
        self.run_with_input(&["create", "--raw", &path, "--filename=-"], token, TIMEOUT / 6)
            .await
            .with_context(|| {
                format!("cannot read the metrics of {} on {} through the operator", pod.name, pod.node)
            })
    }

    /// An empty `namespace` is the context's.
    pub async fn volume_of(&self, namespace: &str, claim: &str) -> Result<String> {
        let namespace = format!("--namespace={namespace}");
        let bound =
            text(&self.get(&["persistentvolumeclaims", claim, &namespace]).await?["spec"]["volumeName"]);
        anyhow::ensure!(!bound.is_empty(), "the claim {claim} is not bound");
        let handle = handle_of(&self.get(&["persistentvolumes", &bound]).await?);
        Ok(handle.with_context(|| format!("the claim {claim} is not Millrace's"))?.name)
    }

    /// Each of a cluster's PersistentVolumes, with its volume. The names differ for one that was written by hand.
    pub async fn persistent_volumes(&self, cluster: &str) -> Result<Vec<(String, String)>> {
        let names = |found: &Value| {
            let handle = handle_of(found).filter(|handle| handle.cluster == cluster)?;
            Some((text(&found["metadata"]["name"]), handle.name))
        };
        Ok(self.list(&["persistentvolumes"]).await?.iter().filter_map(names).collect())
    }

    /// Each PersistentVolume's claim, as NAMESPACE/NAME.
    pub async fn claims(&self, scope: &str) -> Result<HashMap<String, String>> {
        let claims = self.list(&["persistentvolumeclaims", scope]).await?;
        Ok(claims.iter().map(|claim| (text(&claim["spec"]["volumeName"]), full_name(claim))).collect())
    }
}
