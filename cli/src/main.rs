//! The `millrace` binary: argument parsing and wiring only.

mod bench;
mod care;
mod commands;
mod daemons;
mod dataset;
mod doctor;
mod engine;
mod etcd;
mod import;
mod kubectl;
mod local;
mod mounts;
mod options;
mod output;
mod place;
mod profile;
mod status;
mod stripe;
mod top;
mod trash;
mod volume;
mod wait;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::output::print;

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
    Local(Box<local::Local>),
    /// Mount a volume of a running local pool as another, independent client
    Mount(local::Mount),
    /// Stage or remove a local pool's Datasets, or have one in Kubernetes adopt earlier data
    #[command(subcommand)]
    Dataset(dataset::Command),
    /// Create, snapshot, clone, recall, remove, undelete or purge a volume
    #[command(subcommand)]
    Volume(volume::Command),
    /// Wait until every closed or synced file beneath a path is in the pool, and not only in a node's local tier
    Wait(wait::Wait),
    /// Copy a folder to S3 as plain objects, leaving out those that are there already
    ///
    /// It takes AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL, AWS_REGION and AWS_CA_BUNDLE.
    Export(commands::export::Export),
    /// Show a pool's health, drives, capacity, volumes and Datasets; exits with 1 if it is Unavailable
    Status(status::Show),
    /// List a pool's drives, and those that it did not claim, with the reason
    Drives(status::Show),
    /// List a pool's volumes
    Volumes(status::List),
    /// List a pool's Datasets
    Datasets(status::List),
    /// Show which drives hold a file
    Stripe(stripe::Stripe),
    /// Show I/O as it happens, by pod and volume
    Top(top::Top),
    /// Show how a pod uses its storage, with advice
    Profile(profile::Profile),
    /// Check kernels, devices and networks, and say how to fix what is wrong
    ///
    /// As `kubectl millrace doctor`, or with --cluster, --context or --node, it checks the cluster's nodes. Otherwise it
    /// checks this machine. It exits with 1 if it finds an error.
    Doctor(doctor::Doctor),
    /// Move a local pool's shards off a drive, so that it can be removed
    Drain(care::Drain),
    /// Check every file against the drives, and have them repair what they can
    Fsck(care::Fsck),
    /// Back up metadata onto the drives now
    Backup(care::Backup),
    /// Bring a pool back from the backups on its drives, after its metadata is lost
    Restore(care::Restore),
    /// Rebuild archived files from the archive alone, after the pool itself is lost
    Salvage(commands::salvage::Salvage),
    /// Measure any file system with training, checkpoint and IO500-like workloads
    Bench(bench::Bench),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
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

/// Whether the process was started with SIGHUP ignored, as by `nohup`.
fn ignores_hang_up() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).is_some_and(|mask| mask & 1 == 1)
}

/// Cancelled by the first SIGTERM, SIGINT or SIGHUP. A second SIGINT ends the process at once.
fn stop_on_signal() -> Result<CancellationToken> {
    let heeds_hang_up = !ignores_hang_up();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hang_up.recv(), if heeds_hang_up => {}
        }
        drop(guard);
        interrupt.recv().await;
        std::process::exit(130);
    });
    Ok(stop)
}

/// Makes a panic in any thread or task end the process. One that ended only a background task would leave a daemon
/// that holds its lease and answers its probes, and does no work.
fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
}

fn interval(text: &str) -> Result<std::time::Duration, String> {
    millrace_crds::Interval(text.into()).duration()
}

async fn run(command: Command) -> Result<()> {
    let is_daemon = matches!(
        command,
        Command::Operator(_)
            | Command::Csi(_)
            | Command::Storage(_)
            | Command::Client(_)
            | Command::Etcd(_)
            | Command::Import(_)
    );
    if is_daemon {
        millrace_telemetry::init_logs("info");
    } else if place::is_in_pod() {
        // The pod's RUST_LOG is meant for its daemon.
        millrace_telemetry::init_logs_at("warn");
    } else {
        millrace_telemetry::init_logs("warn");
    }
    // A local pool first opens its metadata, which turns a panic at a damaged page into an error.
    if !matches!(command, Command::Local(_)) {
        exit_on_panic();
    }
    match command {
        Command::Local(local) => local.run(stop_on_signal()?).await,
        Command::Mount(mount) => mount.run(stop_on_signal()?).await,
        Command::Dataset(command) => command.run().await,
        Command::Volume(command) => command.run().await,
        Command::Wait(wait) => wait.run(),
        Command::Export(export) => export.run(stop_on_signal()?).await,
        Command::Status(show) => show.status().await,
        Command::Drives(show) => show.drives().await,
        Command::Volumes(list) => list.volumes().await,
        Command::Datasets(list) => list.datasets().await,
        Command::Stripe(stripe) => stripe.run().await,
        Command::Top(top) => top.run().await,
        Command::Profile(profile) => profile.run().await,
        Command::Doctor(doctor) => doctor.run().await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "millrace", &mut script);
            print(&String::from_utf8(script)?)
        }
        Command::Drain(drain) => drain.run().await,
        Command::Fsck(fsck) => fsck.run().await,
        Command::Backup(backup) => backup.run().await,
        Command::Restore(restore) => restore.run().await,
        Command::Salvage(salvage) => salvage.run().await,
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

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    /// It runs itself again, as the process that panics.
    #[tokio::test]
    async fn a_panic_in_a_background_task_ends_the_process() {
        const IS_CHILD: &str = "MILLRACE_TEST_PANIC";
        if std::env::var_os(IS_CHILD).is_some() {
            super::exit_on_panic();
            let _ = tokio::spawn(async { panic!("in the background") }).await;
            return;
        }
        let mut child = Command::new(std::env::current_exe().expect("the test has a path"));
        child.arg("a_panic_in_a_background_task").env(IS_CHILD, "1").stdout(Stdio::null());
        assert_eq!(child.status().ok().and_then(|status| status.code()), Some(101));
    }
}
