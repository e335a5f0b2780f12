//! The list of commands, in the order of `--help`, and what runs each. The daemons are hidden from `--help`, since only
//! the chart and the operator start them.

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use millrace_transport::peers::Mode;

use crate::{
    commands, daemons,
    options::{pod, sizes::SizeOptions},
    process::stop_on_signal,
};

/// Storage for GPU training: an erasure-coded file system, and datasets staged on local disks.
#[derive(Parser)]
#[command(name = "millrace", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub sizes: SizeOptions,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a pool on this machine, in the foreground, and mount its default volume
    Local(Box<commands::local::Local>),
    /// Mount a volume of a running local pool as another, independent client
    Mount(commands::mount::Mount),
    /// Stage or remove a local pool's Datasets, or have one in Kubernetes adopt earlier data
    #[command(subcommand)]
    Dataset(commands::dataset::Command),
    /// Create, snapshot, clone, lock, recall, remove, undelete or purge a volume
    #[command(subcommand)]
    Volume(commands::volume::Command),
    /// In Kubernetes: make a new claim from a Snapshot
    #[command(subcommand)]
    Snapshot(commands::snapshot::Command),
    /// Show the size of a folder of a mounted volume, or give it a quota
    Folder(commands::folder::Folder),
    /// Send snapshots and Datasets to S3 as encrypted backups, or list, check, prune and restore those
    ///
    /// It takes MILLRACE_BACKUP_KEY, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL, AWS_REGION and AWS_CA_BUNDLE.
    #[command(subcommand)]
    Offsite(commands::offsite::Command),
    /// Wait until every closed or synced file beneath a path is in the pool, and not only in a node's local tier
    Wait(commands::wait::Wait),
    /// Copy a folder to S3 as plain objects, leaving out those that are there already
    ///
    /// It takes AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL, AWS_REGION and AWS_CA_BUNDLE.
    Export(commands::export::Export),
    /// Show a pool's health, drives, capacity, volumes and Datasets; exits with 1 if it is Unavailable
    Status(commands::status::Status),
    /// List a pool's drives, and those that it did not claim, with the reason
    Drives(commands::drives::Drives),
    /// List a pool's volumes
    Volumes(commands::volumes::Volumes),
    /// List a pool's Datasets
    Datasets(commands::datasets::Datasets),
    /// In Kubernetes: show the space, the cache and the I/O of each namespace
    Usage(commands::usage::Usage),
    /// Show which drives hold a file
    Stripe(commands::stripe::Stripe),
    /// Show I/O as it happens, by pod and volume
    Top(commands::top::Top),
    /// Show how a pod or a Job has used its storage lately, with advice
    Profile(commands::profile::Profile),
    /// Check kernels, devices and networks, and say how to fix what is wrong
    ///
    /// As `kubectl millrace doctor`, or with --cluster, --context or --node, it checks the cluster's nodes. Otherwise it
    /// checks this machine. It exits with 1 if it finds an error.
    Doctor(commands::doctor::Doctor),
    /// Move a local pool's shards off a drive, so that it can be removed
    Drain(commands::drain::Drain),
    /// Check every file against the drives, and have them repair what they can
    Fsck(commands::fsck::Fsck),
    /// Back up metadata onto the drives now
    Backup(commands::backup::Backup),
    /// Bring a pool back from the backups on its drives, after its metadata is lost
    Restore(commands::restore::Restore),
    /// Rebuild archived files from the archive alone, after the pool itself is lost
    Salvage(commands::salvage::Salvage),
    /// Measure any file system with training, checkpoint and IO500-like workloads
    Bench(commands::bench::Bench),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// In Kubernetes: run the operator and the CSI Controller service
    #[command(hide = true)]
    Operator(daemons::operator::Operator),
    /// In Kubernetes: run a node's CSI plugin
    #[command(hide = true)]
    Csi(daemons::csi::Csi),
    /// In Kubernetes: serve a node's drives and metadata
    #[command(hide = true)]
    Storage(Box<daemons::storage::Storage>),
    /// In Kubernetes: serve a node's mounts and Dataset cache
    #[command(hide = true)]
    Client(daemons::client::Client),
    /// In Kubernetes: run an etcd member
    #[command(hide = true)]
    Etcd(daemons::etcd::Member),
    /// In Kubernetes: wait, as the pod whose eviction a node's drain must ask for
    #[command(hide = true)]
    Guard,
    /// In Kubernetes: import one Dataset
    #[command(hide = true)]
    Import(daemons::import::ImportJob),
    /// In Kubernetes: make one backup, or restore one into a new volume
    #[command(hide = true)]
    OffsiteJob(daemons::offsite::OffsiteJob),
    /// Print the CustomResourceDefinitions
    Crds,
}

impl Command {
    /// The transport of a command that moves data for as long as it runs, or that examines one which does.
    pub fn transport(&self) -> Option<Mode> {
        match self {
            Self::Local(local) => Some(local.client.transport),
            Self::Mount(mount) => Some(mount.client.transport),
            Self::Storage(storage) => Some(storage.common.transport),
            Self::Client(client) => Some(client.common.transport),
            Self::Doctor(doctor) => Some(doctor.transport),
            _ => None,
        }
    }

    pub fn init_logs(&self) {
        let is_daemon = matches!(
            self,
            Self::Operator(_)
                | Self::Csi(_)
                | Self::Storage(_)
                | Self::Client(_)
                | Self::Etcd(_)
                | Self::Import(_)
        );
        if is_daemon {
            millrace_telemetry::init_logs("info");
        } else if pod::is_in_pod() {
            // The pod's RUST_LOG is meant for its daemon.
            millrace_telemetry::init_logs_at("warn");
        } else {
            millrace_telemetry::init_logs("warn");
        }
    }

    pub async fn run(self) -> Result<()> {
        // A local pool first opens its metadata, which turns a panic at a damaged page into an error.
        if !matches!(self, Self::Local(_)) {
            millrace_telemetry::exit_on_panic();
        }
        match self {
            Self::Local(local) => local.run(stop_on_signal()?).await,
            Self::Mount(mount) => mount.run(stop_on_signal()?).await,
            Self::Dataset(command) => command.run().await,
            Self::Volume(command) => command.run().await,
            Self::Snapshot(command) => command.run().await,
            Self::Folder(folder) => folder.run(),
            Self::Offsite(command) => command.run().await,
            Self::Usage(usage) => usage.run().await,
            Self::OffsiteJob(job) => job.run(stop_on_signal()?).await,
            Self::Wait(wait) => wait.run(),
            Self::Export(export) => export.run(stop_on_signal()?).await,
            Self::Status(status) => status.run().await,
            Self::Drives(drives) => drives.run().await,
            Self::Volumes(volumes) => volumes.run().await,
            Self::Datasets(datasets) => datasets.run().await,
            Self::Stripe(stripe) => stripe.run().await,
            Self::Top(top) => top.run().await,
            Self::Profile(profile) => profile.run().await,
            Self::Doctor(doctor) => doctor.run().await,
            Self::Drain(drain) => drain.run().await,
            Self::Fsck(fsck) => fsck.run().await,
            Self::Backup(backup) => backup.run().await,
            Self::Restore(restore) => restore.run().await,
            Self::Salvage(salvage) => salvage.run().await,
            Self::Bench(bench) => bench.run(stop_on_signal()?).await,
            Self::Completions { shell } => commands::completions::run(shell, Arguments::command()),
            Self::Operator(operator) => operator.run(stop_on_signal()?).await,
            Self::Csi(csi) => csi.run(stop_on_signal()?).await,
            Self::Storage(storage) => storage.run(stop_on_signal()?).await,
            Self::Client(client) => client.run(stop_on_signal()?).await,
            Self::Etcd(member) => member.run(stop_on_signal()?).await,
            Self::Guard => daemons::guard::run(stop_on_signal()?).await,
            Self::Import(import) => import.run(stop_on_signal()?).await,
            Self::Crds => commands::crds::run(),
        }
    }
}
