//! Passing metrics and activity between the processes of one machine, for `millrace top` and `profile` on a local pool.
//!
//! Each process listens on two abstract Unix sockets, which need no port and leave no file behind. On one it writes its
//! metrics to whoever connects. On the other it first reads a question about its mounts' activity. An abstract socket
//! has no permissions, so any process in the same network namespace can read the figures. Whether it also gets the
//! names of folders depends on its user, which the kernel vouches for.

use std::{
    collections::BTreeSet,
    io::{self, Read, Write},
    net::Shutdown,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    time::Duration,
};

use crate::{
    activity::{self, Activity, Asker, MAX_QUESTION_BYTES, Question},
    metrics,
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Keeps a listener that fails at once, as when the process is out of file descriptors, from spinning.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// Any process can listen under a group's name, so an answer's size is bounded.
const MAX_BYTES: u64 = 16 << 20;

/// What the names of a group's sockets for metrics begin with.
fn metrics_prefix(group: &str) -> String {
    format!("millrace/{group}/")
}

fn activity_prefix(group: &str) -> String {
    format!("millrace-activity/{group}/")
}

fn answer_metrics(mut peer: UnixStream) -> io::Result<()> {
    peer.set_write_timeout(Some(TIMEOUT))?;
    peer.write_all(metrics::render().as_bytes())
}

fn answer_activity(mut peer: UnixStream) -> io::Result<()> {
    let user = rustix::net::sockopt::socket_peercred(&peer)?.uid;
    let is_owner = user.is_root() || user == rustix::process::geteuid();
    let asker = if is_owner { Asker::Owner } else { Asker::Observer };

    peer.set_read_timeout(Some(TIMEOUT))?;
    peer.set_write_timeout(Some(TIMEOUT))?;
    let mut question = Vec::new();
    (&peer).take(MAX_QUESTION_BYTES as u64).read_to_end(&mut question)?;
    peer.write_all(activity::answer(&question, asker)?.as_bytes())
}

/// Answers on a new socket whose name begins with `prefix`, from a thread of its own.
fn listen(prefix: &str, answer: fn(UnixStream) -> io::Result<()>) -> io::Result<()> {
    let unique = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
    let name = format!("{prefix}{}-{unique}", std::process::id());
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

fn ask(name: &str, question: Option<&[u8]>) -> io::Result<String> {
    let mut peer = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    if let Some(question) = question {
        peer.set_write_timeout(Some(TIMEOUT))?;
        peer.write_all(question)?;
        peer.shutdown(Shutdown::Write)?;
    }
    peer.set_read_timeout(Some(TIMEOUT))?;
    let mut text = String::new();
    peer.take(MAX_BYTES).read_to_string(&mut text)?;
    Ok(text)
}

/// The answer of each socket in this network namespace whose name begins with `prefix`, and that gives one.
fn ask_all(prefix: &str, question: Option<&[u8]>) -> io::Result<Vec<String>> {
    let table = std::fs::read("/proc/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    // The table has a name once for the listener, and again for each of its connections.
    let names: BTreeSet<&str> = table
        .lines()
        .filter_map(|line| Some(line.split_once(" @")?.1))
        .filter(|name| name.starts_with(prefix))
        .collect();
    Ok(names.into_iter().filter_map(|name| ask(name, question).ok()).collect())
}

/// Offers this process's metrics to [`gather`], and its mounts' activity to [`gather_activity`].
pub fn offer(group: &str) -> io::Result<()> {
    listen(&metrics_prefix(group), answer_metrics)?;
    listen(&activity_prefix(group), answer_activity)
}

/// The metrics of each process on this machine that offers them under `group`, and answers.
pub fn gather(group: &str) -> io::Result<Vec<String>> {
    ask_all(&metrics_prefix(group), None)
}

/// The activity of each mount whose process, on this machine, offers it under `group`, and answers.
pub fn gather_activity(group: &str, question: &Question) -> io::Result<Vec<Activity>> {
    let answers = ask_all(&activity_prefix(group), Some(&serde_json::to_vec(question)?))?;
    let lists = answers.iter().filter_map(|answer| serde_json::from_str::<Vec<Activity>>(answer).ok());
    Ok(lists.flatten().collect())
}
