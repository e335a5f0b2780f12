//! Reading the metrics of Millrace's own processes.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    time::Duration,
};

use crate::metrics;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BYTES: u64 = 16 << 20;

#[derive(Debug, PartialEq)]
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

fn sample(line: &str) -> Option<Sample> {
    let (series, value) = line.rsplit_once(' ').filter(|_| !line.starts_with('#'))?;
    let (name, mut rest) = series.split_once('{').unwrap_or((series, ""));
    let mut labels = BTreeMap::new();
    while let Some((label, quoted)) = rest.split_once("=\"") {
        let mut text = String::new();
        let mut chars = quoted.chars();
        loop {
            text.push(match chars.next()? {
                '"' => break,
                '\\' => chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?,
                plain => plain,
            });
        }
        labels.insert(label.trim_start_matches(',').into(), text);
        rest = chars.as_str();
    }
    Some(Sample { name: name.into(), labels, value: value.parse().ok()? })
}

pub fn parse(text: &str) -> impl Iterator<Item = Sample> {
    text.lines().filter_map(sample)
}

/// Gives this process's metrics to `gather`, through an abstract socket, which leaves no file behind.
pub fn offer(group: &str) -> io::Result<()> {
    let unique = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
    let name = format!("millrace/{group}/{}-{unique}", std::process::id());
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    std::thread::spawn(move || {
        for peer in listener.incoming() {
            let answered = peer.and_then(|mut peer| {
                peer.set_write_timeout(Some(TIMEOUT))?;
                peer.write_all(metrics::render().as_bytes())
            });
            answered.unwrap_or_else(|_| std::thread::sleep(Duration::from_millis(100)));
        }
    });
    Ok(())
}

/// The metrics of each process in this network namespace that offers them under `group`, and answers.
pub fn gather(group: &str) -> io::Result<Vec<String>> {
    let sockets = std::fs::read("/proc/net/unix")?;
    let prefix = format!("millrace/{group}/");
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets
        .lines()
        .filter_map(|line| Some(line.split_once(" @")?.1))
        .filter(|name| name.starts_with(&prefix));
    let ask = |name: &str| {
        let peer = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
        let mut text = String::new();
        peer.set_read_timeout(Some(TIMEOUT))?;
        peer.take(MAX_BYTES).read_to_string(&mut text).map(|_| text)
    };
    Ok(std::collections::BTreeSet::from_iter(names).into_iter().flat_map(ask).collect())
}
