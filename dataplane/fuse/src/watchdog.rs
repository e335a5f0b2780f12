//! Ending a connection whose server has been killed, and that no other process keeps.
//!
//! The kernel does that by itself once the process is gone. But a thread that was having pages dropped waits for the
//! answers of its own dead process, and keeps it from going. So a small child waits to abort the connection.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
};

use millrace_handover::mount_table;
use rustix::{
    fs::{Mode, OFlags, openat},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
    process::{Signal, set_parent_process_death_signal},
};

/// Writes to its output, which aborts the connection, when its input closes or it gets SIGHUP.
const SCRIPT: &str = "trap 'echo 1; exit' HUP; read -r _; echo 1";

/// The child that aborts a connection when this is dropped, or this process dies.
pub struct Watchdog(Child);

/// The file that aborts the connection when it is written to.
fn abort_switch(target: &Path) -> io::Result<File> {
    let mount = mount_table::mount_at(target)?.ok_or(io::ErrorKind::NotFound)?;
    let name = format!("{}/abort", mount.device.trim_start_matches("0:"));
    if !rustix::process::geteuid().is_root() {
        return File::options().write(true).open(Path::new("/sys/fs/fuse/connections").join(name));
    }

    // Root can mount the control file system for itself, and so does not need it to be at its usual path.
    let settings = fsopen("fusectl", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&settings)?;
    let connections = fsmount(&settings, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    Ok(openat(connections, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?.into())
}

impl Watchdog {
    /// Watches over the mount at `target`. The child is signalled when the calling thread ends, so that thread must last
    /// as long as the connection is served.
    pub fn start(target: &Path) -> io::Result<Self> {
        let mut command = Command::new("sh");
        command.args(["-c", SCRIPT]).process_group(0);
        command.stdin(Stdio::piped()).stdout(abort_switch(target)?).stderr(Stdio::null());
        // SAFETY: it makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::HUP))?)) };
        command.spawn().map(Self)
    }
}

impl Drop for Watchdog {
    /// Waiting for the child closes its input, which makes it abort the connection.
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}
