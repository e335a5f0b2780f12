//! The `etcd` program: which versions are safe, and the flags that it must be started with.

use std::process::Command;

use millrace_protocol::error::{Error, Result};

use crate::{MAX_BATCH_BYTES, MAX_BATCH_WRITES};

/// The size at which etcd refuses every write.
pub const QUOTA_BYTES: i64 = 8 << 30;

/// What etcd must be started with: room for Millrace's largest batch, and checks that its members' data agree.
pub fn server_flags() -> [String; 7] {
    [
        format!("--max-txn-ops={MAX_BATCH_WRITES}"),
        format!("--max-request-bytes={}", 2 * MAX_BATCH_BYTES),
        format!("--quota-backend-bytes={QUOTA_BYTES}"),
        // Nothing uses this address. Without it, etcd serves gRPC through a general HTTP server, which costs more for each
        // request and lets large reads starve a watch.
        "--listen-client-http-urls=https://127.0.0.1:0".into(),
        // It keeps this many entries in memory, and an entry can be a whole batch.
        "--snapshot-count=10000".into(),
        "--experimental-initial-corrupt-check=true".into(),
        "--experimental-compact-hash-check-enabled=true".into(),
    ]
}

/// Refuses the `etcd` on PATH if it can lose data. Before 3.5.28 and 3.6.9 it can answer a linearizable read with
/// stale data, and renew a lease that has been revoked; the sweep and membership rest on both.
pub fn check_program() -> Result<()> {
    let output = Command::new("etcd").arg("--version").output();
    let output = output.map_err(|error| Error::Invalid(format!("cannot run etcd: {error}")))?;
    check_version(&String::from_utf8_lossy(&output.stdout))
}

fn check_version(printed: &str) -> Result<()> {
    let version = printed
        .lines()
        .find_map(|line| line.strip_prefix("etcd Version: "))
        .unwrap_or("of an unknown version");
    match version.split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect::<Vec<u32>>()[..] {
        [3, 5, (28..), ..] | [3, 6, (9..), ..] | [3, (7..), ..] | [(4..), ..] => Ok(()),
        _ => Err(Error::Invalid(format!(
            "etcd {version} is too old to keep metadata safely: install 3.5.28, 3.6.9 or a later patch of \
             either"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_etcd_that_can_lose_commits_is_refused() {
        let check = |version| check_version(&format!("etcd Version: {version}\nGo Version: go1.19.8\n"));
        for version in ["3.5.28", "3.5.30", "3.6.9", "3.10.0", "4.0.0"] {
            assert_eq!(check(version), Ok(()));
        }
        for version in
            ["2.3.8", "3.3.25", "3.4.23", "3.4.40", "3.5.0-beta.9", "3.5.27", "3.6.8", "3.5", "new"]
        {
            assert!(check(version).unwrap_err().to_string().contains(&format!("etcd {version} is too old")));
        }
        assert!(check_version("").unwrap_err().to_string().contains("unknown version"));
    }
}
