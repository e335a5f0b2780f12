//! What a drive keeps so that the pool can be found without its engine: `map`, the latest pool map, and on
//! some drives `backup`, a copy of all metadata.
//!
//! A backup is `MAGIC` and then records, each after its length in four little-endian bytes: a `Stamp`, pages
//! of keys and values, and `None` to mark the end. Everything here blocks.

use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use millrace_core::{pool_map::PoolMap, record};
use millrace_meta::{
    engine::{Key, MAX_BATCH_BYTES, Value},
    view::Stamp,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

const MAP: &str = "map";
const BACKUP: &str = "backup";
const MAGIC: &[u8] = b"millrace backup 1\n";
const MAX_RECORD_BYTES: u64 = 64 << 20;
/// Small enough that a page, with one more entry, loads in one batch.
const PAGE_BYTES: usize = MAX_BATCH_BYTES / 8;

pub type Page = Vec<(Key, Value)>;

/// The file is there whole, or as it was before.
pub fn replace(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file =
        BufWriter::new(File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?);
    if let Err(error) = write(&mut file).and_then(|()| file.into_inner()?.sync_all()) {
        let _ = fs::remove_file(draft);
        return Err(error);
    }
    fs::rename(draft, path)?;
    File::open(path.parent().unwrap_or(Path::new(".")))?.sync_all()
}

fn write_record(file: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let bytes = record::stored(value);
    file.write_all(&(bytes.len() as u32).to_le_bytes())?;
    file.write_all(&bytes)
}

fn read_record<T: DeserializeOwned>(file: &mut impl Read) -> io::Result<T> {
    let (mut len, mut bytes) = ([0; 4], Vec::new());
    file.read_exact(&mut len).map_err(|error| io::Error::other(format!("it is cut short: {error}")))?;
    let len = u64::from(u32::from_le_bytes(len));
    if len > MAX_RECORD_BYTES || file.take(len).read_to_end(&mut bytes)? as u64 != len {
        return Err(io::Error::other("it is cut short or damaged"));
    }
    record::decode(&bytes).map_err(io::Error::other)
}

pub fn save_map(root: &Path, map: &PoolMap) -> io::Result<()> {
    replace(&root.join(MAP), |file| write_record(file, map))
}

pub fn map(root: &Path) -> io::Result<PoolMap> {
    read_record(&mut File::open(root.join(MAP))?)
}

/// The earlier backup stays unless every page comes without an error.
pub fn save_backup(
    root: &Path,
    stamp: Stamp,
    pages: impl Iterator<Item = io::Result<Page>>,
) -> io::Result<()> {
    replace(&root.join(BACKUP), |file| {
        file.write_all(MAGIC)?;
        write_record(file, &stamp)?;
        for page in pages {
            let mut entries =
                page?.into_iter().map(|(key, value)| (ByteBuf::from(key), ByteBuf::from(value))).peekable();
            while entries.peek().is_some() {
                let mut bytes = 0;
                let take = || {
                    entries
                        .next_if(|_| bytes < PAGE_BYTES)
                        .inspect(|(key, value)| bytes += key.len() + value.len())
                };
                write_record(file, &Some(std::iter::from_fn(take).collect::<Vec<_>>()))?;
            }
        }
        write_record(file, &None::<()>)
    })
}

pub fn backup(root: &Path) -> io::Result<(Stamp, impl Iterator<Item = io::Result<Page>> + use<>)> {
    let (mut file, mut magic) = (BufReader::new(File::open(root.join(BACKUP))?), [0; MAGIC.len()]);
    file.read_exact(&mut magic)?;
    if magic != MAGIC {
        return Err(io::Error::other("it is not a backup that this build reads"));
    }
    let (stamp, mut file) = (read_record(&mut file)?, Some(file));
    let next =
        move || {
            let page = read_record::<Option<Vec<(ByteBuf, ByteBuf)>>>(file.as_mut()?).transpose();
            file.take_if(|_| !matches!(page, Some(Ok(_))));
            Some(page?.map(|page| {
                page.into_iter().map(|(key, value)| (key.into_vec(), value.into_vec())).collect()
            }))
        };
    Ok((stamp, std::iter::from_fn(next)))
}

pub fn erase(root: &Path) -> io::Result<()> {
    for path in [MAP, BACKUP].iter().flat_map(|name| [root.join(name), root.join(name).with_extension("new")])
    {
        if path.try_exists()? {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// The stamp of a backup that reads through to its end.
pub fn verify(root: &Path) -> io::Result<Stamp> {
    let (stamp, mut pages) = backup(root)?;
    pages.try_for_each(|page| page.map(drop)).map(|()| stamp)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_reads_back_and_no_damage_or_failed_successor_goes_unnoticed() {
        let (dir, stamp) = (tempfile::tempdir().unwrap(), Stamp { incarnation: 1, serial: 2, unix_s: 3 });
        let pages: Vec<Page> =
            (0..3).map(|page| (0..4).map(|n| (vec![page, n], vec![n; 9])).collect()).collect();
        save_backup(dir.path(), stamp, pages.iter().cloned().map(Ok)).unwrap();
        assert!(
            save_backup(
                dir.path(),
                Stamp { serial: 9, ..stamp },
                [Ok(pages[0].clone()), Err(io::Error::other("cut"))].into_iter()
            )
            .is_err()
        );
        let (read, back) = backup(dir.path()).unwrap();
        assert_eq!((read, back.collect::<io::Result<Vec<_>>>().unwrap()), (stamp, pages));

        let (path, good) = (dir.path().join(BACKUP), fs::read(dir.path().join(BACKUP)).unwrap());
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 1 << (at % 8);
            for bad in [&flipped, &good[..at]] {
                fs::write(&path, bad).unwrap();
                assert!(verify(dir.path()).is_err(), "byte {at}");
            }
        }
    }
}
