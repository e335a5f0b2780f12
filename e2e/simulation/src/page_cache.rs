//! A model of a kernel's page cache, with shared mappings.

use std::{collections::BTreeMap, io, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use millrace_client::{
    error::Result,
    fs::{BaselineFolder, Conflict, FileSystem, InKernel, Kernel, KernelNames, Placement, StaleName},
};
use millrace_core::{ids::InodeId, ranges::Ranges};

use crate::client::{Client, cx};

const PAGE_BYTES: usize = 4096;

struct Page {
    bytes: Vec<u8>,
    is_dirty: bool,
}

/// The one file that is mapped.
struct Mapped {
    fs: Arc<FileSystem>,
    handle: u64,
    pages: BTreeMap<u64, Page>,
}

impl Mapped {
    async fn fault(&mut self, offset: usize) -> (&mut Page, usize) {
        let start = (offset - offset % PAGE_BYTES) as u64;
        if !self.pages.contains_key(&start) {
            let bytes = self.fs.read_pages(self.handle, start, PAGE_BYTES as u32).await.unwrap().concat();
            self.pages.insert(start, Page { bytes, is_dirty: false });
        }
        (self.pages.get_mut(&start).unwrap(), offset % PAGE_BYTES)
    }

    /// A failure shows at the next sync.
    async fn write_back(&mut self, ranges: &Ranges) {
        for (offset, page) in &mut self.pages {
            if ranges.overlaps(&(*offset..offset + PAGE_BYTES as u64)) && std::mem::take(&mut page.is_dirty) {
                let _ = self.fs.write(&mut cx(), self.handle, Placement::Mapped(*offset), &page.bytes).await;
            }
        }
    }
}

#[derive(Default)]
pub struct PageCache {
    mapped: tokio::sync::Mutex<Option<Mapped>>,
    pub conflicts: parking_lot::Mutex<Vec<Conflict>>,
}

/// It is promised no names or attributes.
#[async_trait]
impl KernelNames for PageCache {
    fn forget_attr(&self, _: InodeId) -> io::Result<InKernel> {
        Ok(InKernel::Absent)
    }

    async fn forget_names(&self, _: Vec<StaleName>) -> io::Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Kernel for PageCache {
    async fn invalidate(&self, _: InodeId, ranges: &Ranges, _: u64) -> io::Result<()> {
        if let Some(mapped) = &mut *self.mapped.lock().await {
            mapped.write_back(ranges).await;
            mapped.pages.retain(|offset, _| !ranges.overlaps(&(*offset..offset + PAGE_BYTES as u64)));
        }
        Ok(())
    }

    fn report(&self, _: InodeId, conflict: &Conflict) {
        self.conflicts.lock().push(conflict.clone());
    }
}

impl PageCache {
    pub fn of(client: &Client, folder: PathBuf) -> Arc<Self> {
        let cache = Arc::new(Self::default());
        client.0.use_page_cache(cache.clone(), BaselineFolder::Scratch(folder));
        cache
    }

    pub async fn map(&self, client: &Client, name: &str) {
        let mut opened = client.0.open(client.stat(name).await.unwrap().id, true).await.unwrap();
        client.0.note_readable(&mut opened);
        *self.mapped.lock().await =
            Some(Mapped { fs: client.0.clone(), handle: opened.handle, pages: BTreeMap::new() });
    }

    pub async fn load(&self, offset: usize) -> u8 {
        let mut mapped = self.mapped.lock().await;
        let (page, at) = mapped.as_mut().unwrap().fault(offset).await;
        page.bytes[at]
    }

    pub async fn store(&self, offset: usize, byte: u8) {
        let mut mapped = self.mapped.lock().await;
        let (page, at) = mapped.as_mut().unwrap().fault(offset).await;
        page.bytes[at] = byte;
        page.is_dirty = true;
    }

    pub async fn sync(&self) -> Result<()> {
        let mut guard = self.mapped.lock().await;
        let mapped = guard.as_mut().unwrap();
        mapped.write_back(&Ranges::everything()).await;
        let fs = mapped.fs.clone();
        let handle = mapped.handle;
        drop(guard);
        fs.sync(handle).await
    }

    pub async fn unmap(&self) -> Result<()> {
        let synced = self.sync().await;
        let mapped = self.mapped.lock().await.take().unwrap();
        synced.and(mapped.fs.release(mapped.handle).await)
    }
}
