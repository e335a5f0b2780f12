//! The file that says which pool a drive belongs to, and which drive it is.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::Path,
};

use millrace_core::{
    ids::{DriveId, PoolId},
    record,
};
use serde::{Deserialize, Serialize};

use crate::direct_io::sync_blocking;

pub(crate) const FILE: &str = "label";
/// The label while it is being written. It is renamed when the drive is ready.
pub(crate) const DRAFT_FILE: &str = "label.new";
const MAGIC: &[u8] = b"millrace drive\n";
/// The version of the drive's whole layout: folders, file names, shard headers and the shard log.
const FORMAT: u32 = 2;
/// The same layout with no shard log. A drive has this format until it first needs a log.
const FORMAT_WITHOUT_LOG: u32 = 1;
const MAX_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Label {
    format: u32,
    pub pool: PoolId,
    pub drive: DriveId,
}

impl Label {
    pub fn generate(pool: PoolId) -> Self {
        Self { format: FORMAT_WITHOUT_LOG, pool, drive: DriveId(uuid::Uuid::new_v4()) }
    }

    pub fn has_log(&self) -> bool {
        self.format != FORMAT_WITHOUT_LOG
    }

    pub fn with_log(self) -> Self {
        Self { format: FORMAT, ..self }
    }

    /// The folder's label, or `None` if it has none.
    pub fn read(root: &Path) -> io::Result<Option<Self>> {
        let mut bytes = Vec::new();
        match File::open(root.join(FILE)).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        Self::decode(&bytes).map(Some)
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let body =
            bytes.strip_prefix(MAGIC).ok_or_else(|| io::Error::other("its label is not Millrace's"))?;
        let label: Self =
            record::decode(body).map_err(|error| io::Error::other(format!("its label: {error}")))?;
        if !(FORMAT_WITHOUT_LOG..=FORMAT).contains(&label.format) {
            let format = label.format;
            return Err(io::Error::other(format!(
                "it has format {format}, and this build reads {FORMAT}: upgrade Millrace"
            )));
        }
        Ok(label)
    }

    /// Writes the label, durably. It appears under its own name only once `prepare` has succeeded.
    pub fn write(&self, root: &Path, prepare: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut draft = File::create(root.join(DRAFT_FILE))?;
        draft.write_all(&[MAGIC, &record::stored(self)].concat())?;
        sync_blocking(&draft)?;
        prepare()?;
        fs::rename(root.join(DRAFT_FILE), root.join(FILE))?;
        sync_blocking(&File::open(root)?)
    }
}
