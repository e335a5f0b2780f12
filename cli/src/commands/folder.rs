//! `millrace folder`: a folder's total size and its quota, through their extended attributes.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Args, ValueHint};
use millrace_protocol::folder::{FolderXattr, parse_limit};
use rustix::{fs::XattrFlags, io::Errno};
use serde::Serialize;

use crate::output::{Output, bytes, table};

#[derive(Clone, Copy)]
struct Limit(Option<u64>);

fn limit(text: &str) -> Result<Limit, &'static str> {
    match text {
        "none" => Ok(Limit(None)),
        _ => parse_limit(text.as_bytes())
            .map(|most| Limit(Some(most)))
            .ok_or("write a number, a size such as 500Gi, or none"),
    }
}

#[derive(Args)]
pub struct Folder {
    /// A folder of a mounted volume
    #[arg(value_hint = ValueHint::DirPath)]
    path: PathBuf,
    /// The most bytes that may be beneath it, such as 500Gi, or none
    #[arg(long, value_name = "SIZE", value_parser = limit)]
    max_bytes: Option<Limit>,
    /// The most files, folders and links that may be beneath it, or none
    #[arg(long, value_name = "COUNT", value_parser = limit)]
    max_files: Option<Limit>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    bytes: u64,
    files: u64,
    max_bytes: Option<u64>,
    max_files: Option<u64>,
}

impl Folder {
    fn explain(&self, errno: Errno) -> anyhow::Error {
        let path = self.path.display();
        match errno {
            _ if self.path.is_file() => anyhow!("{path} is a file: name a folder"),
            Errno::NODATA | Errno::NOTSUP => {
                anyhow!("{path} is not a folder of a Millrace volume, or is in a snapshot from version 0.1.0")
            }
            Errno::INVAL => anyhow!(
                "{path} is a volume's root, whose quota is the volume's size: choose a folder within it"
            ),
            Errno::PERM => {
                anyhow!("only root and the owner of {path} can set its quota, and not from another namespace")
            }
            _ => anyhow!("{path}: {errno}"),
        }
    }

    fn get(&self, xattr: FolderXattr) -> Result<u64, Errno> {
        let mut value = [0; 32];
        let len = rustix::fs::getxattr(&self.path, xattr.name(), &mut value[..])?;
        parse_limit(&value[..len]).ok_or(Errno::NODATA)
    }

    fn set(&self, xattr: FolderXattr, limit: Option<Limit>) -> Result<Option<u64>, Errno> {
        match limit {
            Some(Limit(Some(most))) => rustix::fs::setxattr(
                &self.path,
                xattr.name(),
                most.to_string().as_bytes(),
                XattrFlags::empty(),
            )?,
            Some(Limit(None)) => rustix::fs::removexattr(&self.path, xattr.name())?,
            None => {}
        }
        match self.get(xattr) {
            Err(Errno::NODATA) => Ok(None),
            found => found.map(Some),
        }
    }

    /// The sizes come first, so that no other file system is given attributes that mean nothing to it.
    fn report(&self) -> Result<Report, Errno> {
        Ok(Report {
            bytes: self.get(FolderXattr::Bytes)?,
            files: self.get(FolderXattr::Files)?,
            max_bytes: self.set(FolderXattr::MaxBytes, self.max_bytes)?,
            max_files: self.set(FolderXattr::MaxFiles, self.max_files)?,
        })
    }

    pub fn run(self) -> Result<()> {
        let report = self.report().map_err(|errno| self.explain(errno))?;
        let max_files = report.max_files.map(|most| most.to_string()).unwrap_or_default();
        let row = [bytes(Some(report.bytes)), bytes(report.max_bytes), report.files.to_string(), max_files];
        self.output.show(&report, || table(["SIZE", "MAX-SIZE", "FILES", "MAX-FILES"], [row]))
    }
}
