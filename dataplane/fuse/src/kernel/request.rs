//! Decoding the kernel's requests.

use std::ffi::CStr;

use millrace_telemetry::activity::Kind;
use zerocopy::FromBytes;

use super::{
    abi,
    abi::{InHeader, capability, opcode},
};

/// A decoded request. Its names and data are borrowed from the message.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub header: InHeader,
    pub operation: Operation<'a>,
    /// Whether an earlier server may have acted on it.
    pub is_resent: bool,
}

/// What a request asks for. It is about the header's inode: a file, or the directory that a name is in.
#[derive(Clone, Copy)]
pub enum Operation<'a> {
    Lookup(&'a [u8]),
    GetAttr,
    Statx,
    SetAttr(abi::SetattrIn),
    ReadLink,
    /// Makes any kind of inode, without opening it. `target` is for a symbolic link.
    Make {
        name: &'a [u8],
        mode: u32,
        umask: u32,
        device: u32,
        target: Option<&'a [u8]>,
    },
    /// Makes a regular file of this name, and opens it.
    Create(abi::CreateIn, &'a [u8]),
    /// Makes a file with no name, and opens it.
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
    /// Gives the inode `existing` another name.
    Link {
        existing: u64,
        name: &'a [u8],
    },
    Open {
        flags: i32,
    },
    Read(abi::IoIn),
    Write(abi::IoIn, &'a [u8]),
    /// A descriptor is being closed.
    Flush(abi::FlushIn),
    /// The last descriptor or mapping of an open file has gone.
    Release {
        handle: u64,
    },
    Sync {
        handle: u64,
    },
    OpenDirectory,
    ReadDirectory(ListingRequest),
    SyncDirectory,
    ReleaseDirectory,
    Statfs,
    GetXattr {
        name: &'a [u8],
        max_bytes: u32,
    },
    ListXattrs {
        max_bytes: u32,
    },
    /// Sets an extended attribute or, with no value, removes it.
    SetXattr {
        name: &'a [u8],
        value: Option<&'a [u8]>,
        flags: i32,
        clears_set_group: bool,
    },
    TestLock(abi::LockIn),
    SetLock {
        lock: abi::LockIn,
        may_wait: bool,
    },
    Allocate(abi::FallocateIn),
    Seek(abi::SeekIn),
    Copy(abi::CopyIn),
    Ioctl(abi::IoctlIn, &'a [u8]),
    /// A signal has come for the caller of the request `target`.
    Interrupt {
        target: u64,
    },
    /// The kernel's answer to a notification. It needs no answer itself.
    Echo,
    /// The kernel has dropped inodes from its cache. Millrace keeps no count of those, and this needs no answer.
    Forget,
    Unsupported,
}

impl Operation<'_> {
    /// Whether the operation changes the file system, or opens a file in order to.
    pub fn is_change(&self) -> bool {
        use Operation::*;
        match self {
            Open { flags } => flags & libc::O_ACCMODE != libc::O_RDONLY,
            SetAttr(_) | Make { .. } | Create(..) | CreateNameless(_) | Remove { .. } | Rename { .. } => true,
            Link { .. } | Write(..) | SetXattr { .. } | Allocate(_) | Copy(_) => true,
            _ => false,
        }
    }

    /// What the operation is counted as.
    pub fn kind(&self) -> Kind {
        use Operation::*;
        match self {
            Lookup(_) => Kind::Lookup,
            GetAttr | Statx => Kind::Getattr,
            SetAttr(_) => Kind::Setattr,
            ReadLink => Kind::Readlink,
            Make { .. } | Create(..) | CreateNameless(_) => Kind::Create,
            Remove { .. } => Kind::Remove,
            Rename { .. } => Kind::Rename,
            Link { .. } => Kind::Link,
            Open { .. } => Kind::Open,
            Read(_) => Kind::Read,
            Write(..) => Kind::Write,
            Flush(_) => Kind::Flush,
            Release { .. } => Kind::Release,
            Sync { .. } => Kind::Fsync,
            OpenDirectory => Kind::Opendir,
            ReadDirectory(_) => Kind::Readdir,
            SyncDirectory => Kind::Fsyncdir,
            ReleaseDirectory => Kind::Releasedir,
            Statfs => Kind::Statfs,
            GetXattr { .. } => Kind::Getxattr,
            ListXattrs { .. } => Kind::Listxattr,
            SetXattr { .. } => Kind::Setxattr,
            TestLock(_) => Kind::Getlk,
            SetLock { .. } => Kind::Lock,
            Allocate(_) => Kind::Fallocate,
            Seek(_) => Kind::Lseek,
            Copy(_) => Kind::Copy,
            Ioctl(..) | Interrupt { .. } | Echo | Forget | Unsupported => Kind::Other,
        }
    }
}

/// Asks for a page of a directory's entries.
#[derive(Clone, Copy)]
pub struct ListingRequest {
    /// The offset of the last entry that the kernel has, or zero.
    pub after: u64,
    pub max_bytes: u32,
    /// Set for READDIRPLUS.
    pub with_attrs: bool,
}

/// What is left to decode of a message. Each method returns `None` if that is too short.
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

    /// Each arm takes its fields in the order in which they are written here, which must be the message's.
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
                umask: 0,
                device: 0,
                target: Some(self.name()?),
            },
            opcode::MKNOD => {
                let abi::MknodIn { mode, device, umask, .. } = self.next()?;
                Make { name: self.name()?, mode, umask, device, target: None }
            }
            opcode::MKDIR => {
                let [mode, umask] = self.next::<[u32; 2]>()?;
                Make { mode: libc::S_IFDIR | mode, umask, name: self.name()?, device: 0, target: None }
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
            opcode::LINK => Link { existing: self.next()?, name: self.name()? },
            opcode::OPEN => Open { flags: self.next()? },
            opcode::READ => Read(self.next()?),
            opcode::WRITE => Write(self.next()?, self.0),
            opcode::FLUSH => Flush(self.next()?),
            opcode::RELEASE => Release { handle: self.next()? },
            opcode::FSYNC => Sync { handle: self.next()? },
            opcode::OPENDIR => OpenDirectory,
            opcode::READDIR | opcode::READDIRPLUS => {
                let abi::IoIn { offset, len, .. } = self.next()?;
                let with_attrs = code == opcode::READDIRPLUS;
                ReadDirectory(ListingRequest { after: offset, max_bytes: len, with_attrs })
            }
            opcode::FSYNCDIR => SyncDirectory,
            opcode::RELEASEDIR => ReleaseDirectory,
            opcode::STATFS => Statfs,
            opcode::GETXATTR => GetXattr { max_bytes: self.word()?, name: self.name()? },
            opcode::LISTXATTR => ListXattrs { max_bytes: self.word()? },
            opcode::SETXATTR => {
                let [len, flags] = self.next::<[i32; 2]>()?;
                // A connection whose first server did not agree to SETXATTR_EXT has the name here.
                let name_bytes = self.0.len().checked_sub(len as usize + 1)?;
                let is_extended = self.0[..name_bytes].contains(&0);
                let clears_set_group = is_extended && self.word()? & abi::XATTR_CLEAR_SET_GROUP != 0;
                SetXattr { name: self.name()?, value: Some(self.0), flags, clears_set_group }
            }
            opcode::REMOVEXATTR => {
                SetXattr { name: self.name()?, value: None, flags: 0, clears_set_group: false }
            }
            opcode::GETLK => TestLock(self.next()?),
            opcode::SETLK | opcode::SETLKW => {
                SetLock { lock: self.next()?, may_wait: code == opcode::SETLKW }
            }
            opcode::FALLOCATE => Allocate(self.next()?),
            opcode::LSEEK => Seek(self.next()?),
            opcode::COPY_FILE_RANGE => Copy(self.next()?),
            opcode::IOCTL => Ioctl(self.next()?, self.0),
            opcode::INTERRUPT => Interrupt { target: self.next()? },
            opcode::NOTIFY_REPLY => Echo,
            opcode::FORGET | opcode::BATCH_FORGET => Forget,
            _ => Unsupported,
        })
    }
}

impl<'a> Request<'a> {
    /// Decodes a message, unless it is too short.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let mut arguments = Arguments(message);
        let header: InHeader = arguments.next()?;
        let operation = arguments.operation(header.opcode)?;
        Some(Self { header, operation, is_resent: header.unique & abi::RESENT != 0 })
    }

    /// The number that the kernel first gave the request. Origins rise in the order in which requests are made.
    pub fn origin(&self) -> u64 {
        self.header.unique & !abi::RESENT
    }

    pub fn is_lock_wait(&self) -> bool {
        matches!(self.operation, Operation::SetLock { may_wait: true, .. })
    }

    pub fn is_write_back(&self) -> bool {
        matches!(self.operation, Operation::Write(io, _) if io.is_write_back())
    }

    /// Whether the kernel may have sent it in the background. A request does not say so itself.
    pub fn may_be_background(&self) -> bool {
        matches!(self.operation, Operation::Read(_) | Operation::Write(..) | Operation::Release { .. })
    }
}

/// What a kernel offers in INIT, its first request.
pub struct Offer {
    /// That request's number.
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
