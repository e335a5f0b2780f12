//! The names of the files in a spool folder. A name is made atomically, so all that a successor needs besides a spool's
//! log is kept in names.

use std::fmt;

use millrace_core::ids::{InodeId, VolumeId};

/// The name of a spool's file.
#[derive(Clone)]
pub struct SpoolName {
    pub volume: VolumeId,
    pub inode: InodeId,
    /// The file's data version before it became locally owned.
    pub data_version: u64,
    /// The random number by which the file's ownership record names this spool. It is never zero.
    pub token: u64,
    /// Orders the spools by when they were begun.
    pub serial: u64,
    /// The pod that began it.
    pub writer: String,
}

impl fmt::Display for SpoolName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { volume, inode, data_version, token, serial, writer } = self;
        write!(f, "v1.{}.{}.{data_version}.{token}.{serial}.{writer}", volume.0, inode.0)
    }
}

impl SpoolName {
    pub fn parse(text: &str) -> Option<Self> {
        let ["v1", volume, inode, data_version, token, serial, writer] =
            text.split('.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let [volume, inode, data_version, token, serial] =
            [volume, inode, data_version, token, serial].map(|number| number.parse().ok());
        Some(Self {
            volume: VolumeId(volume?),
            inode: InodeId(inode?),
            data_version: data_version?,
            token: token?,
            serial: serial?,
            writer: writer.into(),
        })
    }
}

/// What a drained spool is a copy of.
#[derive(Clone, Copy)]
pub struct KeptCopy {
    pub data_version: u64,
    /// How much of the spool counts.
    pub synced: u64,
}

/// The name of the empty file that says that a spool has drained.
pub struct KeptRecord<'a> {
    pub spool_file: &'a str,
    /// The pool's incarnation when it drained. In any other, the record is void.
    pub incarnation: u32,
    pub copy: KeptCopy,
}

impl fmt::Display for KeptRecord<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { spool_file, incarnation, copy: KeptCopy { data_version, synced } } = self;
        write!(f, "{spool_file}+{incarnation}+{data_version}+{synced}")
    }
}

/// What a file in a spool folder is, by its name.
pub enum FolderEntry<'a> {
    Spool(SpoolName),
    /// It would be a spool, but this build cannot parse its name.
    UnknownSpool,
    Record(KeptRecord<'a>),
    /// It has the fields of a record, but they are not numbers.
    MalformedRecord,
    Other,
}

impl<'a> FolderEntry<'a> {
    pub fn parse(file: &'a str) -> Self {
        match file.split('+').collect::<Vec<_>>()[..] {
            [spool] => SpoolName::parse(spool).map_or(Self::UnknownSpool, Self::Spool),
            [spool_file, incarnation, data_version, synced] => {
                let (Ok(incarnation), Ok(data_version), Ok(synced)) =
                    (incarnation.parse(), data_version.parse(), synced.parse())
                else {
                    return Self::MalformedRecord;
                };
                Self::Record(KeptRecord { spool_file, incarnation, copy: KeptCopy { data_version, synced } })
            }
            _ => Self::Other,
        }
    }
}
