//! FUSE for a revision that is not wholly staged. Nothing in it ever changes, so the kernel may keep all
//! that it is told, and an inode's number is its place in the index, so a successor needs nothing handed on.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use millrace_client::fs::Context;
use millrace_dataset::{cache::Contents, index::ROOT};
use millrace_handover::pod_mounts::Subject;
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;

use crate::{
    kernel::{
        abi,
        abi::capability,
        reply::{Outcome, PREFERRED_IO_BYTES, Reply},
        request::{Operation, Request},
        server::Handler,
    },
    meter::{Class, ERRORS, Meter, REQUESTS},
};

const FOR_GOOD: Duration = Duration::from_secs(365 * 86_400);

pub struct Dataset {
    contents: Arc<Contents>,
    meter: Arc<Meter>,
}

impl Dataset {
    pub fn new(contents: Arc<Contents>, subject: &Subject) -> Self {
        Self { contents, meter: Meter::new(subject, "dataset") }
    }

    /// The node that a request is about.
    fn begin(&self, operation: &'static str, request: Request) -> Result<u32, Errno> {
        REQUESTS.with([operation]).inc();
        let id = request.header.node.checked_sub(abi::ROOT).and_then(|id| u32::try_from(id).ok());
        id.filter(|id| self.contents.index.get(*id).is_some()).ok_or(Errno::STALE)
    }

    fn attributes(&self, id: u32) -> abi::Attr {
        let node = self.contents.index.node(id);
        let time = self.contents.index.modified(id).duration_since(UNIX_EPOCH).unwrap_or_default();
        let seconds = time.as_secs() as i64;
        abi::Attr {
            inode: abi::ROOT + u64::from(id - ROOT),
            size: node.size,
            blocks: node.size.div_ceil(512),
            atime: seconds,
            mtime: seconds,
            ctime: seconds,
            atime_nanos: time.subsec_nanos(),
            mtime_nanos: time.subsec_nanos(),
            ctime_nanos: time.subsec_nanos(),
            mode: node.kind.mode(),
            // For a directory, this tells `find` that its subdirectories are not counted.
            links: 1,
            block_bytes: PREFERRED_IO_BYTES,
            ..Default::default()
        }
    }

    fn lookup(&self, request: Request, name: &[u8]) -> Outcome {
        // Opens never come here, and each file is looked up once.
        let _timer = self.meter.begin(Class::Open);
        let parent = self.begin("lookup", request)?;
        let id = match name {
            b"." => parent,
            b".." => self.contents.index.node(parent).parent,
            _ => self.contents.index.child(parent, name).ok_or(Errno::NOENT)?,
        };
        Ok(Reply::entry(self.attributes(id), FOR_GOOD))
    }

    fn list(&self, request: Request, after: u64, room: u32) -> Outcome {
        let id = self.begin("readdir", request)?;
        let index = &self.contents.index;
        let dots = [(id, &b"."[..]), (index.node(id).parent, b"..")];
        let children = index.children(id);
        let mut reply = Reply::default();
        for at in after as usize..dots.len() + children.len() {
            let (id, name) = match at.checked_sub(dots.len()) {
                Some(child) => (children[child], index.name(children[child])),
                None => dots[at],
            };
            if !reply.list(room, self.attributes(id), name, at as u64 + 1, None) {
                break;
            }
        }
        Ok(reply)
    }
}

impl Handler for Dataset {
    const CAPABILITIES: u64 =
        capability::PARALLEL_DIROPS | capability::ASYNC_DIO | capability::EXPORT_SUPPORT;

    fn answer_at_once(&self, request: Request) -> Option<Outcome> {
        Some(match request.operation {
            Operation::Read(_) => return None,
            Operation::Lookup(name) => self.lookup(request, name),
            Operation::GetAttr => {
                self.begin("getattr", request).map(|id| Reply::attr(self.attributes(id), FOR_GOOD))
            }
            Operation::ReadDirectory { after, room, .. } => self.list(request, after, room),
            Operation::Statfs => {
                Ok(Reply::statfs(self.contents.revision.bytes, 0, self.contents.revision.files, 0))
            }
            Operation::Release { .. } | Operation::ReleaseDirectory => Ok(Reply::default()),
            // After this answer to an open or a flush the kernel stops asking, and keeps its pages.
            _ => Err(Errno::NOSYS),
        })
    }

    async fn answer(&self, request: Request<'_>, _: &mut Context, _: Option<&CancellationToken>) -> Outcome {
        let Operation::Read(io) = request.operation else { return Err(Errno::NOSYS) };
        let id = self.begin("read", request)?;
        let _timer = self.meter.begin(Class::Read);
        let contents = self.contents.clone();
        // As a task, since it may be staging the file for other readers too.
        let read = tokio::spawn(async move { contents.read(id, io.offset, io.len).await });
        match read.await.unwrap_or_else(|error| Err(error.into())) {
            Ok(read) => {
                self.meter.moved(Class::Read, read.parts.iter().map(Bytes::len).sum());
                Ok(Reply::data(read.parts))
            }
            Err(error) => {
                tracing::warn!("answered a read of a Dataset with an I/O error: {error:#}");
                ERRORS.with([]).inc();
                Err(Errno::IO)
            }
        }
    }
}
