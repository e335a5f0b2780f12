//! A folder of this machine, or of a mounted claim. Symbolic links are followed.

use std::{
    ffi::OsStr,
    fs::{File, Metadata},
    io::{self, Read, Seek, SeekFrom},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use millrace_client::fs::VERSION_XATTR;

use super::{Changed, Filter, Kind, Listing, Object, Range, Source};

const BATCH_FILES: usize = 256;

#[derive(Clone)]
pub struct Directory {
    root: PathBuf,
    /// Where a claim is mounted. A link that leaves it would read the importer's own files.
    mount: Option<PathBuf>,
    location: String,
}

pub(crate) const BROKEN_LINK: &str = "is a broken link";

/// Any other error, such as EIO, may hide a file that is there.
fn leads_nowhere(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG))
}

/// The change time cannot be set back, so no rewrite goes unnoticed.
fn version(metadata: &Metadata) -> String {
    let fields = [
        metadata.ino() as i64,
        metadata.len() as i64,
        metadata.ctime(),
        metadata.ctime_nsec(),
        metadata.mtime(),
        metadata.mtime_nsec(),
    ];
    hex::encode(&blake3::hash(fields.map(i64::to_le_bytes).as_flattened()).as_bytes()[..10])
}

impl Directory {
    pub fn local(path: &str) -> Result<Self> {
        let root = std::path::absolute(path).context("spec.source.directory.path")?;
        Ok(Self { location: root.display().to_string(), root, mount: None })
    }

    pub fn of_claim(claim: &str, mount: &Path, path: &str) -> Self {
        let path = path.trim_start_matches('/');
        Self {
            root: mount.join(path),
            mount: Some(mount.into()),
            location: format!("/{path} of the claim {claim}"),
        }
    }

    fn is_within_mount(&self, path: &Path) -> bool {
        self.mount.as_ref().is_none_or(|mount| path.canonicalize().is_ok_and(|real| real.starts_with(mount)))
    }

    fn unreadable(&self, path: &[u8], error: &io::Error) -> anyhow::Error {
        let name = format!("{:?}", String::from_utf8_lossy(path));
        let rights =
            if self.mount.is_some() { "set spec.source.pvc.runAsUser to a user that can, or " } else { "" };
        match error.kind() {
            io::ErrorKind::NotFound => Changed(name).into(),
            _ => anyhow!(
                "cannot read {name} in {}: {error}; {rights}leave it out with spec.exclude",
                self.location
            ),
        }
    }

    fn walk(&self, filter: &Filter) -> Result<Listing> {
        let field = if self.mount.is_some() { "pvc" } else { "directory" };
        ensure!(
            self.root.is_dir() && self.is_within_mount(&self.root),
            "{} is not a folder: check spec.source.{field}.path",
            self.location
        );
        let relative =
            |path: &Path| path.strip_prefix(&self.root).unwrap_or(path).as_os_str().as_bytes().to_vec();
        let mut listing = Listing::default();
        let mut walk = walkdir::WalkDir::new(&self.root).follow_links(true).into_iter();
        // A folder is listed only while nothing has been found in it.
        let mut empty: Option<(usize, Vec<u8>)> = None;
        while let Some(next) = walk.next() {
            let depth = next.as_ref().map_or_else(walkdir::Error::depth, walkdir::DirEntry::depth);
            listing.objects.extend(
                empty
                    .take()
                    .filter(|(own, _)| depth <= *own)
                    .map(|(_, path)| Object::new(&path, Kind::Directory, 0, "")),
            );
            let (entry, metadata) = match next
                .and_then(|entry| entry.metadata().map(|metadata| (entry, metadata)))
            {
                Ok(found) => found,
                Err(error) => {
                    let (path, is_link) =
                        error.path().map_or((Vec::new(), false), |path| (relative(path), path.is_symlink()));
                    match error.io_error() {
                        None => listing.unusable.push((path.into(), "is a link to a folder above it")),
                        Some(cause) if is_link && leads_nowhere(cause) => {
                            listing.unusable.push((path.into(), BROKEN_LINK))
                        }
                        Some(_)
                            if !path.is_empty()
                                && (filter.excludes(&path)
                                    || filter.excludes(&[&path[..], b"/"].concat())) => {}
                        Some(cause) => return Err(self.unreadable(&path, cause)),
                    }
                    continue;
                }
            };
            let path = relative(entry.path());
            let escapes = entry.path_is_symlink() && !self.is_within_mount(entry.path());
            let is_bookkeeping = self.mount.as_ref().is_some_and(|mount| {
                entry.file_name() == "lost+found" && entry.path().parent() == Some(mount)
            });
            if escapes || is_bookkeeping {
                metadata.is_dir().then(|| walk.skip_current_dir());
                listing.unusable.extend(escapes.then(|| (path.into(), "is a link that leaves the volume")));
            } else if metadata.is_file() {
                let kind = if metadata.mode() & 0o100 == 0 { Kind::File } else { Kind::Executable };
                listing.objects.push(Object::new(&path, kind, metadata.len(), &version(&metadata)));
            } else if !metadata.is_dir() {
                listing.unusable.push((path.into(), "is a socket, a pipe or a device"));
            } else if depth > 0 {
                empty = Some((depth, path));
            }
        }
        listing.objects.extend(empty.map(|(_, path)| Object::new(&path, Kind::Directory, 0, "")));
        Ok(listing)
    }

    /// What a Millrace volume calls the file's present contents.
    pub(crate) async fn version_in_pool(&self, object: &Object) -> Option<String> {
        let path = self.root.join(OsStr::from_bytes(&object.path));
        let ask = move || {
            let mut value = [0; 256];
            let len = rustix::fs::getxattr(path, VERSION_XATTR, &mut value).ok()?;
            String::from_utf8(value[..len].into()).ok()
        };
        tokio::task::spawn_blocking(ask).await.ok()?
    }

    fn read(&self, object: &Object, offset: u64, len: u64) -> Result<Bytes> {
        let read = || {
            let mut file = File::open(self.root.join(OsStr::from_bytes(&object.path)))?;
            let mut bytes = Vec::with_capacity(len as usize);
            if offset > 0 {
                file.seek(SeekFrom::Start(offset))?;
            }
            (&file).take(len).read_to_end(&mut bytes)?;
            Ok((bytes, file.metadata()?))
        };
        let (bytes, metadata) = read().map_err(|error| self.unreadable(&object.path, &error))?;
        ensure!(
            *version(&metadata) == *object.version && bytes.len() as u64 == len,
            Changed(format!("{:?}", object.name()))
        );
        Ok(bytes.into())
    }
}

#[async_trait]
impl Source for Directory {
    fn location(&self) -> String {
        self.location.clone()
    }

    async fn list(&self, filter: &Filter) -> Result<Listing> {
        let directory = self.clone();
        let filter = filter.clone();
        tokio::task::spawn_blocking(move || directory.walk(&filter)).await?
    }

    async fn read_all(&self, ranges: &[Range<'_>]) -> Result<Vec<Bytes>> {
        let directory = self.clone();
        let ranges =
            ranges.iter().map(|range| (range.object.clone(), range.offset, range.len)).collect::<Vec<_>>();
        tokio::task::spawn_blocking(move || {
            ranges.iter().map(|(object, offset, len)| directory.read(object, *offset, *len)).collect()
        })
        .await?
    }

    fn as_directory(&self) -> Option<&Directory> {
        Some(self)
    }

    fn batch(&self) -> usize {
        BATCH_FILES
    }
}
