//! Measures a pool with many clients, many files or many bytes. `e2e/benchmarks/scale.sh` runs it.

mod clients;
mod files;
mod index;
mod petabytes;
mod pool;
mod snapshots;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};
use millrace_engine::etcd;
use millrace_protocol::metadata::drainer;
use millrace_transport::keys::Keys;

use self::pool::{connect, mount, volume};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
    /// Commit the metadata of this many petabytes of large files
    Petabytes { count: f64 },
    /// Print the pool's UUID, and how many inodes the volume has
    Describe,
    /// Build the index of a Dataset of this many files, with its scratch files beside the keys
    Index { files: usize },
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
        Command::Clients { counts } => clients::compare(&keys, &seed, &counts).await?,
        Command::Files { pid, counts } => {
            let fs = mount(&keys, &seed, "files".into()).await?;
            let uncached = mount(&keys, &seed, drainer("scale")).await?;
            files::grow(fs, &uncached, &*connect(&keys, &seed).await?, pid, &counts).await?;
            uncached.unmount().await?;
        }
        Command::Petabytes { count } => {
            let fs = mount(&keys, &seed, "files".into()).await?;
            petabytes::fill(&fs, &*connect(&keys, &seed).await?, count).await?;
        }
        Command::Describe => {
            let pool = connect(&keys, &seed).await?;
            let usage = pool.metadata.volume(volume(&pool).await?.id).await?.usage;
            println!("{} {}", pool.view().map.pool.uuid, usage.inodes);
        }
        Command::Index { files } => index::measure(&keys, files)?,
    }
    Ok(())
}
