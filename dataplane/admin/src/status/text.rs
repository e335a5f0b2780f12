//! A status report as text.

use std::fmt;

use millrace_core::size;

use super::report::{DatasetStatus, Status};

/// A reason as the end of a line, or nothing.
fn note(reason: &Option<String>) -> String {
    reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
}

impl Status {
    fn write_summary(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(reason) = &self.unwritable {
            writeln!(f, "writes      fail: {reason}")?;
        }
        if let Some(progress) = &self.progress {
            writeln!(f, "moves       {progress}")?;
        }
        writeln!(
            f,
            "protection  {}; failure domains that can still be lost: {}",
            self.protection, self.can_lose
        )?;

        let used = size::display(self.capacity.used_bytes);
        let free = size::display(self.capacity.free_bytes);
        let usable = size::display(self.capacity.usable_bytes);
        writeln!(f, "capacity    {used} in files, {free} free of {usable} usable")?;

        if let Some(age) = self.backup_age_seconds {
            let log = if self.backup_is_current { "with every change since" } else { "and behind" };
            writeln!(f, "backup      of metadata, {age} s old, {log}")?;
        }
        if let Some(progress) = &self.metadata_move {
            writeln!(f, "metadata    moving to PostgreSQL; {progress}")?;
        }
        if let Some(archive) = &self.archive {
            writeln!(f, "archive     {archive}")?;
        }
        Ok(())
    }

    fn write_inventory(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for drive in &self.drives {
            let node = if drive.node.is_empty() { String::new() } else { format!("{}:", drive.node) };
            writeln!(f, "drive       {node}{}  {:?}{}", drive.path, drive.state, note(&drive.reason))?;
        }
        for volume in &self.volumes {
            let name = volume.claim.as_ref().unwrap_or(&volume.name);
            let parts = volume.parts.map(|parts| format!(", in {parts} parts")).unwrap_or_default();
            let used = size::display(volume.used_bytes);
            writeln!(f, "volume      {name}  {used}, {} inodes{parts}", volume.inodes)?;
        }
        if !self.trash.is_empty() {
            writeln!(f, "trash       {} deleted, which `millrace volumes` lists", self.trash.len())?;
        }
        for DatasetStatus { name, revision, files, bytes, failure, .. } in &self.datasets {
            let size = size::display(*bytes);
            let revision = revision.as_deref().unwrap_or("none");
            writeln!(
                f,
                "dataset     {name}  {size}, {files} files, revision {revision:.12}{}",
                note(failure)
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "health      {}{}", self.health, note(&self.reason))?;
        if self.drives.is_empty() {
            return Ok(());
        }
        self.write_summary(f)?;
        self.write_inventory(f)
    }
}
