//! The framing of a drive's own files. Each is a run of records, each after its length in four little-endian bytes.

use std::io;

use millrace_core::record;
use serde::{Serialize, de::DeserializeOwned};

use super::files::Files;

/// A longer length is taken for damage, rather than read.
const MAX_RECORD_BYTES: usize = 64 << 20;
/// The least that is read from the drive at once.
const READ_BYTES: usize = 1 << 20;

/// What a file is called until it is whole.
pub(super) fn draft_of(name: &str) -> String {
    format!("{name}.new")
}

/// A record with its length before it.
pub(super) fn framed(value: &impl Serialize) -> Vec<u8> {
    let bytes = record::stored(value);
    [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()
}

/// Replaces a file that has one record. After a crash, the file is either the old one or the new one.
pub(super) async fn write_single(files: &dyn Files, name: &str, value: &impl Serialize) -> io::Result<()> {
    let draft = draft_of(name);
    files.write(&draft, 0, framed(value)).await?;
    files.flush(&draft).await?;
    files.rename(&draft, name).await
}

pub(super) async fn read_single<T: DeserializeOwned>(files: &dyn Files, name: &str) -> io::Result<T> {
    Reader::new(files, name).record().await
}

/// Reads a file from its start. Bytes that are damaged or cut short give `InvalidData`.
pub(super) struct Reader<'a> {
    files: &'a dyn Files,
    name: &'a str,
    /// How much of the file has been returned.
    pub offset: u64,
    buffer: Vec<u8>,
    /// How much of the buffer has been returned.
    used: usize,
}

/// The error for bytes that are not what was written.
pub(super) fn damaged(reason: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.to_string())
}

impl<'a> Reader<'a> {
    pub fn new(files: &'a dyn Files, name: &'a str) -> Self {
        Self { files, name, offset: 0, buffer: Vec::new(), used: 0 }
    }

    pub async fn bytes(&mut self, len: usize) -> io::Result<&[u8]> {
        if self.buffer.len() - self.used < len {
            self.buffer = self.files.read(self.name, self.offset, len.max(READ_BYTES)).await?;
            self.used = 0;
        }
        let bytes = self.buffer.get(self.used..self.used + len).ok_or_else(|| damaged("it is cut short"))?;
        self.used += len;
        self.offset += len as u64;
        Ok(bytes)
    }

    pub async fn record<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let prefix = self.bytes(4).await?.try_into().map_err(damaged)?;
        let len = u32::from_le_bytes(prefix) as usize;
        if len > MAX_RECORD_BYTES {
            return Err(damaged("a record's length is impossible"));
        }
        record::decode(self.bytes(len).await?).map_err(damaged)
    }
}
