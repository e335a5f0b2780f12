//! What `/proc` tells of the thread that made a request. The kernel numbers it in the PID namespace of the process
//! that mounted, which must be this process's too, and gives zero for one that is outside it.

use std::time::Duration;

const LOOK_INTERVAL: Duration = Duration::from_millis(200);
const EXIT_CODE_FIELD: usize = 52;
/// A signal that ends a process shows as a pending SIGKILL, unless it dumps core first.
const FATAL_SIGNALS: [i32; 6] =
    [libc::SIGKILL, libc::SIGQUIT, libc::SIGABRT, libc::SIGSEGV, libc::SIGBUS, libc::SIGXCPU];

/// A field of `/proc/PID/stat` from the third on, by its number in proc(5). The second is a name, and can hold anything.
pub fn field(stat: &[u8], number: usize) -> Option<&str> {
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(number - 3)
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

fn is_killed(pid: u32) -> Option<bool> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let value = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"));
    // It has given up its memory, so it is exiting. Only then is `stat` safe to read: that waits for an `exec`, which
    // may be waiting for this request. One that exits by itself must wait, since it may be about to report success.
    if value("VmSize").is_none() {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        return Some(libc::WIFSIGNALED(field(&stat, EXIT_CODE_FIELD)?.parse().ok()?));
    }
    let signals = |name| u64::from_str_radix(value(name)?, 16).ok();
    let pending = signals("SigPnd")? | signals("ShdPnd")?;
    let fatal = pending & !(signals("SigBlk")? | signals("SigIgn")? | signals("SigCgt")?);
    Some(FATAL_SIGNALS.into_iter().any(|signal| fatal & bit(signal) != 0))
}

/// Returns once the thread has been killed.
///
/// The kernel's INTERRUPT cannot tell that: it comes for any signal, only for the first, and not at all while an
/// exiting process closes its files.
pub async fn death(pid: u32) {
    if pid == 0 {
        return std::future::pending().await;
    }
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        if is_killed(pid) == Some(true) {
            return;
        }
    }
}

/// The paths of the thread's control groups, in which the kubelet puts its pod's UID.
pub fn cgroups(pid: u32) -> Option<String> {
    std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()
}
