//! The `millrace` binary: argument parsing and wiring only.

mod bench;
mod care;
mod daemons;
mod dataset;
mod engine;
mod etcd;
mod import;
mod local;
mod source;
mod status;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Storage for GPU training: an erasure-coded file system, and datasets staged on local disks.
#[derive(Parser)]
#[command(name = "millrace", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a pool on this machine, in the foreground, and mount its default volume
    Local(local::Local),
    /// Mount a volume of a running local pool as another, independent client
    Mount(local::Mount),
    /// Work with the Datasets of a running local pool
    #[command(subcommand)]
    Dataset(dataset::Command),
    /// Show a pool's health, drives, capacity, volumes and Datasets
    Status(status::Status),
    /// Move a local pool's shards off a drive, so that it can be removed
    Drain(care::Drain),
    /// Check every file against the drives, and have them repair what they can
    Fsck(care::Fsck),
    /// Back up metadata onto the drives now
    Backup(care::Backup),
    /// Bring a pool back from the backups on its drives, after its metadata is lost
    Restore(care::Restore),
    /// Measure any file system with training, checkpoint and IO500-like workloads
    Bench(bench::Bench),
    /// In Kubernetes: run the operator and the CSI Controller service
    Operator(daemons::Operator),
    /// In Kubernetes: run a node's CSI plugin
    Csi(daemons::Csi),
    /// In Kubernetes: serve a node's drives and metadata
    Storage(Box<daemons::Storage>),
    /// In Kubernetes: serve a node's mounts and Dataset cache
    Client(daemons::Client),
    /// In Kubernetes: run an etcd member
    Etcd(etcd::Member),
    /// In Kubernetes: wait, as the pod whose eviction a node's drain must ask for
    Guard,
    /// In Kubernetes: import one Dataset
    Import(import::ImportJob),
    /// Print the CustomResourceDefinitions
    Crds,
}

/// Cancelled by the first SIGTERM, SIGINT or SIGHUP. A second SIGINT ends the process at once.
fn stop_on_signal() -> Result<CancellationToken> {
    let (mut terminate, mut interrupt, mut hang_up) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hang_up.recv() => {}
        }
        drop(guard);
        interrupt.recv().await;
        std::process::exit(130);
    });
    Ok(stop)
}

/// A closed pipe, as in `| head`, is not an error.
fn print(text: &str) -> Result<()> {
    match std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        other => Ok(other?),
    }
}

fn interval(text: &str) -> Result<std::time::Duration, String> {
    millrace_crds::Interval(text.into()).duration()
}

async fn run(command: Command) -> Result<()> {
    let is_interactive = matches!(
        command,
        Command::Local(_)
            | Command::Mount(_)
            | Command::Dataset(_)
            | Command::Status(_)
            | Command::Drain(_)
            | Command::Fsck(_)
            | Command::Backup(_)
            | Command::Restore(_)
    );
    millrace_telemetry::init_logs(if is_interactive { "warn" } else { "info" });
    match command {
        Command::Local(local) => local.run(stop_on_signal()?).await,
        Command::Mount(mount) => mount.run(stop_on_signal()?).await,
        Command::Dataset(command) => command.run().await,
        Command::Status(status) => status.run().await,
        Command::Drain(drain) => drain.run().await,
        Command::Fsck(fsck) => fsck.run().await,
        Command::Backup(backup) => backup.run().await,
        Command::Restore(restore) => restore.run().await,
        Command::Bench(bench) => bench.run(stop_on_signal()?).await,
        Command::Operator(operator) => operator.run(stop_on_signal()?).await,
        Command::Csi(csi) => csi.run(stop_on_signal()?).await,
        Command::Storage(storage) => storage.run(stop_on_signal()?).await,
        Command::Client(client) => client.run(stop_on_signal()?).await,
        Command::Import(import) => import.run(stop_on_signal()?).await,
        Command::Etcd(member) => member.run(stop_on_signal()?).await,
        Command::Guard => {
            stop_on_signal()?.cancelled().await;
            Ok(())
        }
        Command::Crds => print(&millrace_crds::definitions_yaml()),
    }
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    millrace_transport::keys::install_crypto();
    // Drives keep files open, and RDMA pins its buffers.
    for resource in [Resource::Nofile, Resource::Memlock] {
        let most = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: most, maximum: most });
    }
    let outcome = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(command));
        // Shutting down would drop the kernel's waiting requests, which answers them with errors. Left
        // unanswered, they go to this process's successor.
        std::mem::forget(runtime);
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("millrace: {error:#}");
            ExitCode::FAILURE
        }
    }
}
