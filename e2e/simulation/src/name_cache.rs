//! A model of a kernel's cache of names and attributes.

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use async_trait::async_trait;
use millrace_client::{
    error::Result,
    fs::{BaselineFolder, Conflict, FileSystem, InKernel, Kernel, KernelNames, StaleName},
};
use millrace_core::{ids::InodeId, ranges::Ranges};
use millrace_protocol::{inode::Attr, metadata::DirectoryName};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::client::cx;

/// An answer, and until when it may be used.
type Kept<T> = (T, Instant);
/// A directory, and a name in it.
type FullName = (InodeId, Vec<u8>);

#[derive(Default)]
pub struct NameCache {
    names: Mutex<BTreeMap<FullName, Kept<Option<InodeId>>>>,
    attrs: Mutex<BTreeMap<InodeId, Kept<Attr>>>,
    /// Locked from a question until its answer is kept, as a directory is.
    asking: tokio::sync::Mutex<()>,
    /// While this is locked, no name can be forgotten.
    pub directory_lock: tokio::sync::Mutex<()>,
    /// How many names it has been told to forget.
    pub forgotten_names: AtomicUsize,
}

fn unexpired<T: Copy>(kept: Option<&Kept<T>>) -> Option<T> {
    kept.filter(|(_, until)| *until > Instant::now()).map(|(answer, _)| *answer)
}

#[async_trait]
impl KernelNames for NameCache {
    fn forget_attr(&self, inode: InodeId) -> io::Result<InKernel> {
        let Ok(_none_is_on_its_way) = self.asking.try_lock() else { return Ok(InKernel::Absent) };
        self.attrs.lock().remove(&inode);
        Ok(InKernel::Present)
    }

    async fn forget_names(&self, names: Vec<StaleName>) -> io::Result<()> {
        self.forgotten_names.fetch_add(names.len(), Ordering::SeqCst);
        let _locks = (self.directory_lock.lock().await, self.asking.lock().await);
        for StaleName { parent, name, .. } in names {
            self.names.lock().remove(&(parent, name.into_vec()));
        }
        Ok(())
    }
}

/// It has no pages.
#[async_trait]
impl Kernel for NameCache {
    async fn invalidate(&self, _: InodeId, _: &Ranges, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn report(&self, _: InodeId, _: &Conflict) {}
}

impl NameCache {
    pub fn of(fs: &Arc<FileSystem>, folder: PathBuf) -> Arc<Self> {
        let cache = Arc::new(Self::default());
        fs.use_page_cache(cache.clone(), BaselineFolder::Scratch(folder));
        cache
    }

    /// What a `stat` would find with no request.
    pub fn cached(&self, at: DirectoryName<'_>) -> Option<Option<Attr>> {
        match unexpired(self.names.lock().get(&(at.parent, at.name.to_vec())))? {
            Some(inode) => unexpired(self.attrs.lock().get(&inode)).map(Some),
            None => Some(None),
        }
    }

    /// The attributes of the inode that has a name, if any has.
    pub async fn stat(&self, fs: &FileSystem, at: DirectoryName<'_>) -> Result<Option<Attr>> {
        if let Some(found) = self.cached(at) {
            return Ok(found);
        }
        let _asking = self.asking.lock().await;
        let context = &mut cx();
        let found = match fs.lookup(context, at.parent, at.name).await {
            Err(error) if error.errno() == libc::ENOENT => None,
            found => Some(found?),
        };
        let inode = found.map(|attr| attr.id);
        let until = Instant::now() + fs.name_time(context, at, inode);
        self.names.lock().insert((at.parent, at.name.to_vec()), (inode, until));
        if let Some(attr) = found {
            let until = Instant::now() + fs.attr_time(context, &attr);
            self.attrs.lock().insert(attr.id, (attr, until));
        }
        Ok(found)
    }
}
