//! Passing metrics between the processes of one machine, for `millrace top` and `profile` on a local pool.
//!
//! Each process listens on an abstract Unix socket, which needs no port and leaves no file behind. It writes its
//! metrics to whoever connects, and closes. An abstract socket has no permissions, so any process in the same network
//! namespace can read them.

use std::{
    collections::BTreeSet,
    io::{self, Read, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    time::Duration,
};

use crate::metrics;

const TIMEOUT: Duration = Duration::from_secs(5);
/// Keeps a listener that fails at once, as when the process is out of file descriptors, from spinning.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// Any process can listen under a group's name, so an answer's size is bounded.
const MAX_BYTES: u64 = 16 << 20;

/// What the names of a group's sockets begin with.
fn prefix(group: &str) -> String {
    format!("millrace/{group}/")
}

fn answer(mut peer: UnixStream) -> io::Result<()> {
    peer.set_write_timeout(Some(TIMEOUT))?;
    peer.write_all(metrics::render().as_bytes())
}

fn ask(name: &str) -> io::Result<String> {
    let peer = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    peer.set_read_timeout(Some(TIMEOUT))?;
    let mut text = String::new();
    peer.take(MAX_BYTES).read_to_string(&mut text)?;
    Ok(text)
}

/// Offers this process's metrics to [`gather`], from a thread of its own.
pub fn offer(group: &str) -> io::Result<()> {
    let unique = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
    let name = format!("{}{}-{unique}", prefix(group), std::process::id());
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    std::thread::spawn(move || {
        for peer in listener.incoming() {
            if peer.and_then(answer).is_err() {
                std::thread::sleep(PAUSE_AFTER_ERROR);
            }
        }
    });
    Ok(())
}

/// The metrics of each process in this network namespace that offers them under `group`, and answers.
pub fn gather(group: &str) -> io::Result<Vec<String>> {
    let table = std::fs::read("/proc/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    let prefix = prefix(group);
    // The table has a name once for the listener, and again for each of its connections.
    let names: BTreeSet<&str> = table
        .lines()
        .filter_map(|line| Some(line.split_once(" @")?.1))
        .filter(|name| name.starts_with(&prefix))
        .collect();
    Ok(names.into_iter().filter_map(|name| ask(name).ok()).collect())
}
