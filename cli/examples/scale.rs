//! Measures a pool with many clients or many files. `e2e/benchmarks/scale.sh` runs it.

use std::{
    cell::Cell,
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use futures::future::try_join_all;
use millrace_admin::connection::Seed;
use millrace_client::{
    fs::{Context, FileSystem, Options, Placement},
    pool::{DEFAULT_IO_TIMEOUT, PoolClient},
};
use millrace_core::ids::InodeId;
use millrace_engine::etcd;
use millrace_protocol::{
    metadata::{DirectoryName, NewInode, drainer},
    volume::VolumeSpec,
};
use millrace_transport::{keys::Keys, peers::Mode};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const FILE_BYTES: usize = 4 << 20;
const PHASE: Duration = Duration::from_secs(8);
const FILES_PER_DIRECTORY: usize = 1000;
const WRITERS: usize = 125;
const SAMPLES: u32 = 2000;

#[derive(Parser)]
struct Arguments {
    /// The folder with the pool's keys
    keys: PathBuf,
    /// A metadata server
    #[arg(long, default_value = "127.0.0.1:7401")]
    seed: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make the keys, and print the flags that etcd needs
    Prepare,
    /// Write and read with each of these numbers of clients
    Clients { counts: Vec<usize> },
    /// Grow a volume to each of these numbers of files, and time operations on it
    Files {
        /// The storage daemon, whose memory is reported
        #[arg(long)]
        pid: u32,
        counts: Vec<usize>,
    },
}

async fn connect(keys: &Path, seed: &str) -> Result<Arc<PoolClient>> {
    Ok(PoolClient::connect(
        Seed::Name(seed.into()),
        &Keys::load(keys)?.identity(),
        Mode::Tcp,
        DEFAULT_IO_TIMEOUT,
    )
    .await?)
}

async fn mount(keys: &Path, seed: &str, client: String) -> Result<Arc<FileSystem>> {
    let pool = connect(keys, seed).await?;
    let spec = VolumeSpec::new("scale", "4+2".parse()?);
    let volume = pool.metadata.create_volume(spec, None).await?.volume;
    Ok(FileSystem::mount(pool, volume.id, Options { client, journal: None }).await?)
}

async fn make(fs: &FileSystem, parent: InodeId, name: impl ToString, mode: u32) -> Result<InodeId> {
    Ok(fs
        .create(
            &mut Context::default(),
            DirectoryName { parent, name: name.to_string().as_bytes() },
            NewInode { mode, uid: 0, gid: 0 },
            0,
            None,
        )
        .await?
        .id)
}

/// Moves whole files until the phase has ended, and returns how many bytes that was.
async fn stream(fs: Arc<FileSystem>, file: InodeId, is_writing: bool, end: Instant) -> Result<usize> {
    let bytes = vec![file.0 as u8; FILE_BYTES];
    let mut moved = 0;
    let handle = fs.open(file, true).await?.handle;
    loop {
        if is_writing {
            fs.write(&mut Context::default(), handle, Placement::At(0), &bytes).await?;
            fs.sync(handle).await?;
        } else {
            let parts = fs.read_fixed(handle, 0, FILE_BYTES as u32).await?;
            ensure!(parts.len() == 4 && parts.iter().all(|part| part[0] == bytes[0]), "wrong bytes");
        }
        moved += FILE_BYTES;
        if Instant::now() > end {
            return Ok(fs.release(handle).await.map(|()| moved)?);
        }
    }
}

/// Returns the MiB a second that they write together, and that they read.
async fn clients(keys: &Path, seed: &str, count: usize) -> Result<[u64; 2]> {
    let run = fastrand::u32(..);
    let join = async |number| {
        let fs = mount(keys, seed, format!("{run}-{number}")).await?;
        anyhow::Ok((make(&fs, InodeId::ROOT, format!("{run}-{number}"), 0o100_644).await?, fs))
    };
    let clients = try_join_all((0..count).map(join)).await?;
    let mut rates = [0; 2];
    for (rate, (phase, is_writing)) in rates.iter_mut().zip([("write", true), ("read", false)]) {
        let began = Instant::now();
        let end = began + PHASE;
        let tasks = clients.iter().map(|(file, fs)| tokio::spawn(stream(fs.clone(), *file, is_writing, end)));
        let moved = try_join_all(tasks).await?.into_iter().collect::<Result<Vec<_>>>()?;
        let total = moved.iter().sum::<usize>();
        let slowest = moved.iter().min().unwrap_or(&0);
        *rate = ((total >> 20) as f64 / began.elapsed().as_secs_f64()) as u64;
        println!(
            "{count} clients {phase} {rate} MiB/s; the slowest gets {}% of the mean",
            100 * slowest * count / total.max(1)
        );
    }
    try_join_all(clients.iter().map(|(_, fs)| fs.unmount())).await?;
    Ok(rates)
}

/// Runs each of the counts in turn, and then prints the medians of those that are the same.
async fn compare_clients(keys: &Path, seed: &str, counts: &[usize]) -> Result<()> {
    let mut runs = BTreeMap::<usize, Vec<[u64; 2]>>::new();
    for &count in counts {
        runs.entry(count).or_default().push(clients(keys, seed, count).await?);
    }
    for (count, mut runs) in runs {
        let [write, read] = [0, 1].map(|phase| {
            runs.sort_by_key(|rates| rates[phase]);
            runs[runs.len() / 2][phase]
        });
        println!(
            "{count} clients, as the median of {} runs: write {write} MiB/s, read {read} MiB/s",
            runs.len()
        );
    }
    Ok(())
}

/// The longest that a change took to reach the drives' backups, until `stop`. It is what a restore could have lost.
async fn worst_lag(pool: &PoolClient, stop: &Cell<bool>) -> Result<Duration> {
    let mut worst = Duration::ZERO;
    while !stop.get() {
        let began = Instant::now();
        pool.metadata.await_backups(pool.view().map.pool).await?;
        worst = worst.max(began.elapsed());
    }
    Ok(worst)
}

/// Makes files as fast as it can while a full backup is made.
async fn back_up_under_load(fs: &FileSystem, pool: &PoolClient, count: usize) -> Result<()> {
    let directory = make(fs, InodeId::ROOT, format!("load-{count}"), 0o40_755).await?;
    let stop = Cell::new(false);
    let load = async |writer| {
        for name in (writer..).step_by(WRITERS).take_while(|_| !stop.get()) {
            make(fs, directory, name, 0o100_644).await?;
        }
        anyhow::Ok(())
    };
    let back_up = async {
        let began = Instant::now();
        let serial: u64 = pool.metadata.request_backup().await?;
        while pool.refresh().await?.backup().is_none_or(|stamp| stamp.serial < serial) {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        stop.set(true);
        anyhow::Ok(began.elapsed())
    };
    let (took, lag, _) =
        tokio::try_join!(back_up, worst_lag(pool, &stop), try_join_all((0..WRITERS).map(load)))?;
    println!(
        "{count} files: under that load, a full backup takes {took:.0?}, and the log lags at most {lag:.1?}"
    );
    Ok(())
}

/// `uncached` is a session that keeps no answers, so that each lookup is the owner's.
async fn files(
    fs: Arc<FileSystem>,
    uncached: &FileSystem,
    pool: &PoolClient,
    pid: u32,
    counts: &[usize],
) -> Result<()> {
    let mut directories = Vec::new();
    for &count in counts {
        let began = Instant::now();
        let before = directories.len();
        for number in before..count / FILES_PER_DIRECTORY {
            let directory = make(&fs, InodeId::ROOT, number, 0o40_755).await?;
            let fs = &fs;
            let fill = async |first| {
                for name in (first..FILES_PER_DIRECTORY).step_by(WRITERS) {
                    make(fs, directory, name, 0o100_644).await?;
                }
                anyhow::Ok(())
            };
            try_join_all((0..WRITERS).map(fill)).await?;
            directories.push(directory);
        }
        let rate =
            ((directories.len() - before) * FILES_PER_DIRECTORY) as f64 / began.elapsed().as_secs_f64();
        let mut looking = Duration::ZERO;
        let mut making = Duration::ZERO;
        let somewhere = || directories[fastrand::usize(..directories.len())];
        for sample in 0..SAMPLES {
            let name = fastrand::usize(..FILES_PER_DIRECTORY).to_string();
            let began = Instant::now();
            uncached.lookup(&mut Context::default(), somewhere(), name.as_bytes()).await?;
            let looked = Instant::now();
            make(&fs, somewhere(), format!("{count}-{sample}"), 0o100_644).await?;
            looking += looked - began;
            making += looked.elapsed();
        }
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default().trim();
        let lookup = looking / SAMPLES;
        let create = making / SAMPLES;
        println!(
            "{count} files: {rate:.0} creates/s together; alone, a lookup {lookup:.0?} and a create \
             {create:.0?}; peak {peak}"
        );
        back_up_under_load(&fs, pool, count).await?;
    }
    Ok(fs.unmount().await?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { keys, seed, command } = Arguments::parse();
    match command {
        Command::Prepare => {
            etcd::check_program()?;
            Keys::generate(&[])?.save(&keys)?;
            println!("{}", etcd::server_flags().join(" "));
        }
        Command::Clients { counts } => compare_clients(&keys, &seed, &counts).await?,
        Command::Files { pid, counts } => {
            let fs = mount(&keys, &seed, "files".into()).await?;
            let uncached = mount(&keys, &seed, drainer("scale")).await?;
            files(fs, &uncached, &*connect(&keys, &seed).await?, pid, &counts).await?;
            uncached.unmount().await?;
        }
    }
    Ok(())
}
