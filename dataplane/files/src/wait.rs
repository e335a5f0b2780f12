//! Waiting until a folder has left every node's local tier.
//!
//! This task asks through a mount, by an extended attribute, so that it works in a user's pod, which has no keys.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use millrace_client::fs::BACKLOG_XATTR;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// Blocks until no closed or synced file beneath `path` is only in a local tier.
pub fn until_drained(path: &Path, timeout: Option<Duration>) -> Result<()> {
    let began = Instant::now();
    let shown = path.display();
    std::fs::metadata(path).with_context(|| format!("cannot find {shown}"))?;
    loop {
        let asked = Instant::now();
        let mut value = [0; 32];
        let len = rustix::fs::getxattr(path, BACKLOG_XATTR, &mut value)
            .with_context(|| format!("{shown} must be on a Millrace volume, and readable"))?;
        let files = String::from_utf8_lossy(&value[..len]);
        if files == "0" {
            return Ok(());
        }

        ensure!(
            timeout.is_none_or(|timeout| began.elapsed() < timeout),
            "{files} files of {shown} are still in a local tier"
        );
        // However long counting takes, it gets at most a fifth of the time.
        std::thread::sleep(SHORTEST_INTERVAL.max(4 * asked.elapsed()));
    }
}
