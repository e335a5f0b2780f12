//! Decoding the kernel's requests.

use std::ffi::CStr;

use zerocopy::FromBytes;

use super::{
    abi,
    abi::{InHeader, capability, opcode},
};

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub header: InHeader,
    pub operation: Operation<'a>,
    /// Whether an earlier server may have acted on it.
    pub is_resent: bool,
}

/// Each is about the header's node: a file, or the directory that a name is in.
#[derive(Clone, Copy)]
pub enum Operation<'a> {
    Lookup(&'a [u8]),
    GetAttr,
    Statx,
    SetAttr(abi::SetattrIn),
    ReadLink,
    /// Any kind of inode, which is not opened.
    Make {
        name: &'a [u8],
        mode: u32,
        device: u32,
        target: Option<&'a [u8]>,
    },
    Create(abi::CreateIn, &'a [u8]),
    CreateNameless(abi::CreateIn),
    Remove {
        name: &'a [u8],
        is_directory: bool,
    },
    Rename {
        name: &'a [u8],
        new_parent: u64,
        new_name: &'a [u8],
        flags: u32,
    },
    Link {
        node: u64,
        name: &'a [u8],
    },
    Open {
        flags: i32,
    },
    Read(abi::IoIn),
    Write(abi::IoIn, &'a [u8]),
    Flush(abi::FlushIn),
    Release {
        handle: u64,
    },
    Sync {
        handle: u64,
    },
    OpenDirectory,
    ReadDirectory {
        after: u64,
        room: u32,
        with_attrs: bool,
    },
    SyncDirectory,
    ReleaseDirectory,
    Statfs,
    GetXattr {
        name: &'a [u8],
        room: u32,
    },
    ListXattrs {
        room: u32,
    },
    /// With no value, it removes.
    SetXattr {
        name: &'a [u8],
        value: Option<&'a [u8]>,
        flags: i32,
    },
    TestLock(abi::LockIn),
    SetLock {
        lock: abi::LockIn,
        may_wait: bool,
    },
    Allocate(abi::FallocateIn),
    Seek(abi::SeekIn),
    Copy(abi::CopyIn),
    /// A signal has come for the caller of this request.
    Interrupt(u64),
    /// The answer to a notification.
    Echo,
    Forget,
    Unsupported,
}

struct Arguments<'a>(&'a [u8]);

impl<'a> Arguments<'a> {
    fn next<T: FromBytes>(&mut self) -> Option<T> {
        let (value, rest) = T::read_from_prefix(self.0).ok()?;
        self.0 = rest;
        Some(value)
    }

    /// A 32-bit number, and the padding or the unused number after it.
    fn word(&mut self) -> Option<u32> {
        self.next::<[u32; 2]>().map(|[word, _]| word)
    }

    fn name(&mut self) -> Option<&'a [u8]> {
        let name = CStr::from_bytes_until_nul(self.0).ok()?.to_bytes();
        self.0 = &self.0[name.len() + 1..];
        Some(name)
    }

    fn operation(mut self, code: u32) -> Option<Operation<'a>> {
        use Operation::*;
        Some(match code {
            opcode::LOOKUP => Lookup(self.name()?),
            opcode::GETATTR => GetAttr,
            opcode::STATX => Statx,
            opcode::SETATTR => SetAttr(self.next()?),
            opcode::READLINK => ReadLink,
            opcode::SYMLINK => Make {
                name: self.name()?,
                mode: libc::S_IFLNK | 0o777,
                device: 0,
                target: Some(self.name()?),
            },
            opcode::MKNOD => {
                let abi::MknodIn { mode, device, .. } = self.next()?;
                Make { name: self.name()?, mode, device, target: None }
            }
            opcode::MKDIR => {
                Make { mode: libc::S_IFDIR | self.word()?, name: self.name()?, device: 0, target: None }
            }
            opcode::CREATE => Create(self.next()?, self.name()?),
            opcode::TMPFILE => CreateNameless(self.next()?),
            opcode::UNLINK | opcode::RMDIR => {
                Remove { name: self.name()?, is_directory: code == opcode::RMDIR }
            }
            opcode::RENAME | opcode::RENAME2 => Rename {
                new_parent: self.next()?,
                flags: if code == opcode::RENAME2 { self.word()? } else { 0 },
                name: self.name()?,
                new_name: self.name()?,
            },
            opcode::LINK => Link { node: self.next()?, name: self.name()? },
            opcode::OPEN => Open { flags: self.next()? },
            opcode::READ => Read(self.next()?),
            opcode::WRITE => Write(self.next()?, self.0),
            opcode::FLUSH => Flush(self.next()?),
            opcode::RELEASE => Release { handle: self.next()? },
            opcode::FSYNC => Sync { handle: self.next()? },
            opcode::OPENDIR => OpenDirectory,
            opcode::READDIR | opcode::READDIRPLUS => {
                let abi::IoIn { offset, len, .. } = self.next()?;
                ReadDirectory { after: offset, room: len, with_attrs: code == opcode::READDIRPLUS }
            }
            opcode::FSYNCDIR => SyncDirectory,
            opcode::RELEASEDIR => ReleaseDirectory,
            opcode::STATFS => Statfs,
            opcode::GETXATTR => GetXattr { room: self.word()?, name: self.name()? },
            opcode::LISTXATTR => ListXattrs { room: self.word()? },
            opcode::SETXATTR => {
                let [_len, flags] = self.next::<[i32; 2]>()?;
                SetXattr { name: self.name()?, value: Some(self.0), flags }
            }
            opcode::REMOVEXATTR => SetXattr { name: self.name()?, value: None, flags: 0 },
            opcode::GETLK => TestLock(self.next()?),
            opcode::SETLK | opcode::SETLKW => {
                SetLock { lock: self.next()?, may_wait: code == opcode::SETLKW }
            }
            opcode::FALLOCATE => Allocate(self.next()?),
            opcode::LSEEK => Seek(self.next()?),
            opcode::COPY_FILE_RANGE => Copy(self.next()?),
            opcode::INTERRUPT => Interrupt(self.next()?),
            opcode::NOTIFY_REPLY => Echo,
            opcode::FORGET | opcode::BATCH_FORGET => Forget,
            _ => Unsupported,
        })
    }
}

impl<'a> Request<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let mut arguments = Arguments(message);
        let header: InHeader = arguments.next()?;
        let operation = arguments.operation(header.opcode)?;
        Some(Self { header, operation, is_resent: header.unique & abi::RESENT != 0 })
    }

    /// The number that the kernel first gave it. They rise in the order in which requests are made.
    pub fn origin(&self) -> u64 {
        self.header.unique & !abi::RESENT
    }
}

/// What a kernel offers in its first request.
pub struct Offer {
    pub unique: u64,
    pub max_readahead: u32,
    pub capabilities: u64,
}

impl Offer {
    pub fn parse(message: &[u8]) -> Option<Self> {
        let mut arguments = Arguments(message);
        let header: InHeader = arguments.next()?;
        let init: abi::InitIn = arguments.next()?;
        let mut capabilities = u64::from(init.flags);
        if capabilities & capability::INIT_EXT != 0 {
            capabilities |= u64::from(arguments.next::<u32>()?) << 32;
        }
        Some(Self { unique: header.unique, max_readahead: init.max_readahead, capabilities })
    }

    pub fn has(&self, capability: u64) -> bool {
        self.capabilities & capability != 0
    }
}
