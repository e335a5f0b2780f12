//! The keys that last: a `redb` file, beneath the batches of a log beside it.
//!
//! The `redb` file has a mark for as long as it needs the log, so a missing log is never taken for an empty one.
//! Opening changes neither.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use millrace_protocol::error::{Error, Result};
use parking_lot::{Mutex, RwLock};
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};

use super::{
    log,
    log::{Log, Mark},
};
use crate::{Key, Value, Writes, unavailable};

const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new("millrace");
const MARK: TableDefinition<(), Mark> = TableDefinition::new("log");
const FEW_WRITES: usize = 16;
const CACHE_BYTES: usize = 64 << 20;

type Outcome<T> = std::result::Result<T, redb::Error>;
type Table = ReadOnlyTable<&'static [u8], &'static [u8]>;

struct Writer {
    /// `None` until the first batch, and after any error.
    log: Option<Log>,
    /// The file has one of these two. Each checkpoint moves to the second.
    mark: Option<Mark>,
    next: Mark,
    is_closed: bool,
}

pub struct Store {
    pub path: PathBuf,
    /// `None` after an I/O error, until the file has been opened again.
    database: RwLock<Option<Database>>,
    logged: RwLock<Writes>,
    writer: Mutex<Writer>,
}

fn open(path: &Path) -> Outcome<(Database, Option<Mark>)> {
    let database = Database::builder().set_cache_size(CACHE_BYTES).create(path)?;
    let transaction = database.begin_write()?;
    transaction.open_table(TABLE)?;
    let mark = transaction.open_table(MARK)?.get(())?.map(|mark| mark.value());
    transaction.commit()?;
    Ok((database, mark))
}

/// Opens the file and verifies every page, which `redb` does not do as it reads: a flipped bit in a key would make an
/// entry vanish. `redb` panics on some damage.
fn open_verified(path: &Path) -> std::result::Result<(Database, Option<Mark>), String> {
    let verify = || {
        let (mut database, mark) = open(path)?;
        match database.check_integrity()? {
            true => Ok((database, mark)),
            false => Err(redb::Error::Corrupted("its pages do not match their checksums".into())),
        }
    };
    std::panic::catch_unwind(verify)
        .map_err(|_| "it has a damaged page".to_owned())?
        .map_err(|error| error.to_string())
}

/// The stored entries of a range, as the logged writes leave them.
fn merged<'a>(
    stored: impl Iterator<Item = Outcome<(Key, Value)>>,
    logged: impl Iterator<Item = (&'a Key, &'a Option<Value>)>,
) -> impl Iterator<Item = Outcome<(Key, Value)>> {
    let mut stored = stored.peekable();
    let mut logged = logged.peekable();
    std::iter::from_fn(move || {
        loop {
            let is_next = |(key, _): &(&Key, _)| {
                stored.peek().is_none_or(|entry| entry.as_ref().is_ok_and(|(other, _)| *key <= other))
            };
            let Some((key, value)) = logged.next_if(is_next) else { return stored.next() };
            stored.next_if(|entry| entry.as_ref().is_ok_and(|(other, _)| other == key));
            if let Some(value) = value {
                return Some(Ok((key.clone(), value.clone())));
            }
        }
    })
}

fn owned(entries: redb::Range<&'static [u8], &'static [u8]>) -> impl Iterator<Item = Outcome<(Key, Value)>> {
    entries.map(|entry| Ok(entry.map(|(key, value)| (key.value().to_vec(), value.value().to_vec()))?))
}

/// Everything, as it was at one instant.
pub struct Snapshot(Table, Writes);

impl Snapshot {
    pub fn entries(&self) -> Result<impl Iterator<Item = Result<(Key, Value)>>> {
        Ok(merged(owned(self.0.iter().map_err(unavailable)?), self.1.iter())
            .map(|entry| entry.map_err(unavailable)))
    }
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let (database, mark) =
            open_verified(path).map_err(|error| Error::Damaged(format!("{}: {error}", path.display())))?;
        let log = path.with_added_extension("log");
        let logged = mark.map(|mark| log::replay(&log, mark)).transpose().map_err(|error| {
            Error::Damaged(format!("{} was last in use with {}: {error}", path.display(), log.display()))
        })?;
        Ok(Self {
            path: path.into(),
            database: Some(database).into(),
            logged: logged.unwrap_or_default().into(),
            writer: Writer { log: None, mark, next: fastrand::u64(..), is_closed: false }.into(),
        })
    }

    /// `redb` refuses all work after an I/O error, such as a full disk, until it is reopened.
    fn with<T>(&self, work: impl FnOnce(&Database) -> Outcome<T>) -> Result<T> {
        let outcome = self.database.read().as_ref().map_or(Err(redb::Error::PreviousIo), work);
        if outcome.is_err() {
            let mut database = self.database.write();
            *database = None;
            *database = open(&self.path).ok().map(|(database, _)| database);
        }
        outcome.map_err(unavailable)
    }

    fn read<T>(&self, work: impl FnOnce(Table) -> Outcome<T>) -> Result<T> {
        self.with(|database| work(database.begin_read()?.open_table(TABLE)?))
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Value>> {
        let logged = self.logged.read().get(key).cloned();
        logged.map_or_else(|| self.read(|table| Ok(table.get(key)?.map(|value| value.value().to_vec()))), Ok)
    }

    pub fn scan(&self, range: &Range<Key>, limit: usize) -> Result<Vec<(Key, Value)>> {
        let logged = self.logged.read();
        self.read(|table| {
            merged(owned(table.range(&range.start[..]..&range.end[..])?), logged.range(range.clone()))
                .take(limit)
                .collect()
        })
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        let logged = self.logged.read();
        self.read(|table| Ok(Snapshot(table, logged.clone())))
    }

    fn save<'a>(
        &self,
        writes: impl IntoIterator<Item = (&'a Key, &'a Option<Value>)>,
        mark: Option<Mark>,
    ) -> Result<()> {
        self.with(|database| {
            let transaction = database.begin_write()?;
            let mut table = transaction.open_table(TABLE)?;
            let mut marks = transaction.open_table(MARK)?;
            for (key, value) in writes {
                match value {
                    Some(value) => table.insert(&key[..], &value[..])?,
                    None => table.remove(&key[..])?,
                };
            }
            match mark {
                Some(mark) => marks.insert((), mark)?,
                None => marks.remove(())?,
            };
            drop((table, marks));
            Ok(transaction.commit()?)
        })
    }

    /// Moves the logged writes into the file. That changes nothing that a reader sees, so it does no harm if its
    /// outcome is unknown.
    fn checkpoint(&self, writer: &mut Writer, mark: Option<Mark>) -> Result<()> {
        let logged = self.logged.read();
        if self.save(&*logged, mark).is_err() {
            // A full disk has no room to copy every page at once. A few at a time reuse those that they free.
            for few in Vec::from_iter(&*logged).chunks(FEW_WRITES) {
                self.save(few.iter().copied(), writer.mark)?;
            }
            self.save([], mark)?;
        }
        drop(logged);
        let saved = std::mem::take(&mut *self.logged.write());
        writer.mark = mark;
        writer.next = fastrand::u64(..);
        drop(saved);
        Ok(())
    }

    pub fn write(&self, writes: Writes) -> Result<()> {
        let writer = &mut *self.writer.lock();
        while !writer.is_closed {
            if let Some((mut log, mark)) = writer.log.take().zip(writer.mark)
                && log.append(mark, &writes).map_err(unavailable)?
            {
                writer.log = Some(log);
                self.logged.write().extend(writes);
                return Ok(());
            }
            let marks: Vec<Mark> = writer.mark.into_iter().chain([writer.next]).collect();
            match Log::begin(&self.path.with_added_extension("log"), &marks) {
                Ok(log) => writer.log = self.checkpoint(writer, Some(writer.next)).map(|()| Some(log))?,
                // A disk with no room for a log must still let files be deleted.
                Err(_) if writer.mark.is_none() => break,
                Err(error) => return Err(unavailable(error)),
            }
        }
        self.save(&writes, None)
    }

    /// Gives the file's free pages back to its disk. Reads and writes wait meanwhile.
    pub fn shrink(&self) -> Result<()> {
        let writer = &mut *self.writer.lock();
        if !self.logged.read().is_empty() {
            // The log is then stale, and the next batch begins it again.
            writer.log = None;
            self.checkpoint(writer, None)?;
        }
        match self.database.write().as_mut() {
            Some(database) => database.compact(redb::CompactionMode::Balanced).map(drop).map_err(unavailable),
            None => Ok(()),
        }
    }

    pub fn close(&self) -> Result<()> {
        let writer = &mut *self.writer.lock();
        writer.log = None;
        self.checkpoint(writer, None)?;
        writer.is_closed = true;
        let _ = std::fs::remove_file(self.path.with_added_extension("log"));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, fs, os::unix::fs::FileExt};

    use super::*;

    fn everything(store: &Store) -> Vec<(Key, Value)> {
        store.snapshot().unwrap().entries().unwrap().collect::<Result<_>>().unwrap()
    }

    #[test]
    fn it_agrees_with_a_map_across_checkpoints_crashes_and_closes() {
        let dir = tempfile::tempdir().unwrap();
        let mut rng = fastrand::Rng::with_seed(3);
        let mut model = BTreeMap::new();
        let path = dir.path().join("db");
        let mut store = Store::open(&path).unwrap();
        for round in 1..=300 {
            let value = |rng: &mut fastrand::Rng| {
                vec![rng.u8(..); if rng.u8(..20) == 0 { 1 << 20 } else { rng.usize(..9) }]
            };
            let writes: Writes =
                (0..3).map(|_| (vec![rng.u8(..24)], rng.bool().then(|| value(&mut rng)))).collect();
            model.extend(writes.clone());
            store.write(writes).unwrap();
            if round % 140 == 0 {
                store.close().unwrap();
            }
            if round % 145 == 0 || round % 125 == 0 {
                drop(store);
                store = Store::open(&path).unwrap();
            }
            let range = vec![rng.u8(..12)]..vec![rng.u8(12..24)];
            let limit = rng.usize(..5);
            let live = model.iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?)));
            let expected: Vec<_> = live.clone().filter(|(key, _)| range.contains(key)).take(limit).collect();
            assert!(
                store.scan(&range, limit).unwrap() == expected && everything(&store).into_iter().eq(live),
                "round {round}"
            );
        }
    }

    #[test]
    fn rot_in_any_page_is_refused_or_harmless() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        let store = Store::open(&path).unwrap();
        store
            .write((0..400u32).map(|n| (format!("key-{n:04}").into_bytes(), Some(vec![7; 40]))).collect())
            .unwrap();
        store.close().unwrap();
        let expected = everything(&store);
        drop(store);
        let good = fs::read(&path).unwrap();
        let places = good
            .windows(8)
            .enumerate()
            .filter(|(_, bytes)| bytes.starts_with(b"key-") && bytes.ends_with(b"50"));
        let mut refused = 0;
        for (at, _) in places {
            let mut flipped = good.clone();
            flipped[at + 1] ^= 1;
            let mut zeroed = good.clone();
            zeroed[at / 4096 * 4096..][..4096].fill(0);
            for bad in [flipped, zeroed] {
                fs::write(&path, bad).unwrap();
                for _ in 0..2 {
                    match Store::open(&path) {
                        Ok(store) => assert!(everything(&store) == expected, "byte {at}"),
                        Err(_) => refused += 1,
                    }
                }
            }
        }
        assert!(refused >= 16, "{refused}");
    }

    #[test]
    fn deleting_and_shrinking_gives_the_disk_its_space_back() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        let store = Store::open(&path).unwrap();
        for value in [Some(vec![1; 1 << 20]), None] {
            for key in 0..24 {
                store.write([(vec![key], value.clone())].into()).unwrap();
            }
        }
        store.shrink().unwrap();
        assert!(fs::metadata(&path).unwrap().len() < 4 << 20);
        store.write([(vec![1], Some(vec![2]))].into()).unwrap();
        drop(store);
        assert_eq!(everything(&Store::open(&path).unwrap()), [(vec![1], vec![2])]);
    }

    #[test]
    fn a_torn_last_batch_is_dropped_and_a_log_that_is_missing_stale_or_rotten_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        let log = dir.path().join("db.log");
        let run = |keys: &[u8]| {
            let store = Store::open(&path).unwrap();
            for key in keys {
                store.write([(vec![*key], Some(vec![]))].into()).unwrap();
            }
            fs::read(&log).unwrap()
        };
        let stale = run(&[1]);
        let old_file = fs::read(&path).unwrap();
        let current = run(&[2, 3, 4]);
        let file = fs::read(&path).unwrap();
        fs::write(&path, old_file).unwrap();
        assert!(Store::open(&path).is_err(), "the file is older than its log");
        fs::write(&path, file).unwrap();
        let spoil = |page: u64| {
            fs::write(&log, &current).unwrap();
            fs::File::options()
                .write(true)
                .open(&log)
                .unwrap()
                .write_all_at(b"rot", page * 4096 + 6)
                .unwrap();
            Store::open(&path).map(|store| everything(&store).len())
        };
        assert_eq!(spoil(3), Ok(3));
        assert!(matches!([spoil(0), spoil(2)], [Err(Error::Damaged(_)), Err(Error::Damaged(_))]));
        fs::write(&log, stale).unwrap();
        assert!(Store::open(&path).is_err());
        fs::remove_file(&log).unwrap();
        assert!(Store::open(&path).is_err());
        assert_eq!(spoil(9), Ok(4));
        Store::open(&path).unwrap().close().unwrap();
        assert!(!log.exists() && everything(&Store::open(&path).unwrap()).len() == 4);
    }
}
