//! The disk under a local tier: flat names, and whole pages.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{
    fs,
    fs::File,
    io,
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::PathBuf,
};

use async_trait::async_trait;
use millrace_core::buffer::Buffer;

/// A folder of spools. Positions and lengths are multiples of a page. The simulation has one of its own.
#[async_trait]
pub trait SpoolFolder: Send + Sync {
    /// Lists each file's name, with its size.
    async fn list(&self) -> io::Result<Vec<(String, u64)>>;

    /// Makes an empty file, whose name is durable.
    async fn create(&self, name: &str) -> io::Result<()>;

    async fn write(&self, name: &str, position: u64, bytes: Buffer) -> io::Result<()>;

    /// Makes durable the writes to a file that have finished.
    async fn sync(&self, name: &str) -> io::Result<()>;

    async fn read(&self, name: &str, position: u64, len: usize) -> io::Result<Buffer>;

    async fn remove(&self, name: &str) -> io::Result<()>;

    /// How much more may be put on the disk.
    fn room_bytes(&self) -> u64;

    /// Shows other processes whether a spool has yet to drain.
    fn mark(&self, name: &str, is_backlog: bool) -> io::Result<()>;
}

/// A spool folder on a real disk. It is locked against other processes while it is open.
pub struct Folder {
    path: PathBuf,
    /// A folder with an empty file for each spool of the backlog.
    marks: Option<PathBuf>,
    free_percent: u64,
    _lock: File,
}

impl Folder {
    /// Opens the folder, and makes it if it is missing. `free_percent` of the disk is left to others.
    pub fn open(path: PathBuf, marks: Option<PathBuf>, free_percent: u64) -> io::Result<Self> {
        for folder in marks.iter().chain([&path]) {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        // Up to three levels may be new.
        for level in path.canonicalize()?.ancestors().take(4) {
            if let Ok(folder) = File::open(level) {
                let _ = folder.sync_all();
            }
        }

        let lock = File::open(&path)?;
        lock.try_lock().map_err(|_| io::Error::other("another process is using it"))?;
        Ok(Self { path, marks, free_percent, _lock: lock })
    }

    /// Runs `work` on a thread that may block, with the file open for direct I/O if its file system allows that.
    async fn with_file<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let path = self.path.join(name);
        let open = move |flags| File::options().read(true).write(true).custom_flags(flags).open(&path);
        tokio::task::spawn_blocking(move || work(open(libc::O_DIRECT).or_else(|_| open(0))?)).await?
    }
}

#[async_trait]
impl SpoolFolder for Folder {
    async fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: fs::DirEntry| {
            Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len()))
        };
        fs::read_dir(&self.path)?.map(|entry| describe(entry?)).collect()
    }

    async fn create(&self, name: &str) -> io::Result<()> {
        let path = self.path.join(name);
        let folder = self.path.clone();
        tokio::task::spawn_blocking(move || File::create(path).and_then(|_| File::open(folder)?.sync_all()))
            .await?
    }

    async fn write(&self, name: &str, position: u64, bytes: Buffer) -> io::Result<()> {
        self.with_file(name, move |file| file.write_all_at(&bytes, position)).await
    }

    async fn sync(&self, name: &str) -> io::Result<()> {
        self.with_file(name, |file| file.sync_data()).await
    }

    async fn read(&self, name: &str, position: u64, len: usize) -> io::Result<Buffer> {
        let mut bytes = Buffer::new(len);
        self.with_file(name, move |file| file.read_exact_at(&mut bytes, position).map(|()| bytes)).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        tokio::fs::remove_file(self.path.join(name)).await
    }

    fn room_bytes(&self) -> u64 {
        rustix::fs::statvfs(&self.path).map_or(0, |disk| {
            disk.f_bavail.saturating_sub(disk.f_blocks / 100 * self.free_percent) * disk.f_frsize
        })
    }

    fn mark(&self, name: &str, is_backlog: bool) -> io::Result<()> {
        let Some(marks) = &self.marks else { return Ok(()) };
        let mark = marks.join(name);
        if is_backlog {
            File::create(mark)?;
        } else if mark.exists() {
            fs::remove_file(mark)?;
        }
        Ok(())
    }
}
