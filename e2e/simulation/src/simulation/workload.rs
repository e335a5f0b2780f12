//! What the clients do, and what they may therefore find.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use millrace_client::{
    error::{Error, Result},
    fs::Placement,
};
use parking_lot::Mutex;

use super::world::{Checker, World};
use crate::{
    client::{Client, cx},
    helpers::random_bytes,
};

pub const LOG: &str = "log";
const MAX_WRITE_BYTES: usize = 40_000;
/// More files than a mount has lanes for, so that some share a bundle.
const BURST_FILES: usize = 8;
const MAX_SMALL_BYTES: usize = 3000;

#[derive(Clone, Default)]
struct File {
    /// What was last acknowledged.
    bytes: Vec<u8>,
    /// While a change is under way, or for good if it got no answer: what it would make of the file.
    doubt: Option<Vec<u8>>,
    /// Its creation or its removal has not been acknowledged.
    may_be_absent: bool,
    readers: u32,
}

impl File {
    fn is_settled(&self) -> bool {
        self.doubt.is_none() && !self.may_be_absent && self.readers == 0
    }
}

pub struct Model {
    pub world: Arc<World>,
    /// Whether sessions outlast every fault, so that no call may fail.
    pub is_strict: bool,
    /// Whether clients save bursts of small files. Few runs do, since the many files make a run slow.
    has_bursts: bool,
    files: Mutex<BTreeMap<String, File>>,
    /// For each record sent to the log, whether it was acknowledged.
    records: Mutex<Vec<bool>>,
    /// Every step holds a clone of the one that was current when it began.
    pub era: Mutex<Arc<()>>,
}

impl Model {
    pub fn new(world: Arc<World>, is_strict: bool) -> Arc<Self> {
        Arc::new(Self {
            world,
            is_strict,
            has_bursts: fastrand::u8(..4) == 0,
            files: Default::default(),
            records: Default::default(),
            era: Default::default(),
        })
    }

    fn choose(&self, fits: impl Fn(&File) -> bool) -> Option<String> {
        fastrand::choice(
            self.files
                .lock()
                .iter()
                .filter(|(_, file)| fits(file))
                .map(|(name, _)| name.clone())
                .collect::<Vec<_>>(),
        )
    }

    fn with<T>(&self, name: &str, change: impl FnOnce(&mut File) -> T) -> T {
        change(self.files.lock().entry(name.into()).or_default())
    }

    pub async fn step(&self, client: &Client) {
        let _era = self.era.lock().clone();
        let fresh = format!("f{:x}", fastrand::u32(..));
        let (what, name, outcome) = match (
            fastrand::u8(..11),
            self.choose(File::is_settled),
            self.choose(|file| !file.may_be_absent),
        ) {
            (0 | 1, Some(name), _) => ("overwrite", name.clone(), self.overwrite(client, &name).await),
            (2, Some(name), _) => ("remove", name.clone(), self.remove(client, &name).await),
            (3..6, _, Some(name)) => ("read", name.clone(), self.read(client, &name).await),
            (6 | 7, ..) => ("append to", LOG.into(), self.append(client).await),
            (8, ..) if self.has_bursts => {
                ("save a burst", fresh.clone(), self.save_burst(client, &fresh).await)
            }
            _ => ("save", fresh.clone(), self.save(client, &fresh).await),
        };
        self.world.note(format!("{what} {name}: {outcome:?}"));
        match outcome.map_err(|error| (error.errno(), error)) {
            Err((libc::EEXIST | libc::ENOENT, error)) => {
                self.world.violate(Checker::MutationsApplyOnce, format!("{what} {name}: {error}"))
            }
            Err((_, error)) if self.is_strict => {
                self.world.violate(Checker::NoErrorWithinTolerance, format!("{what} {name}: {error}"))
            }
            _ => {}
        }
    }

    async fn save(&self, client: &Client, name: &str) -> Result<()> {
        self.with(name, |file| file.may_be_absent = true);
        client.create(name).await?;
        self.with(name, |file| file.may_be_absent = false);
        self.overwrite(client, name).await
    }

    /// Closes many small files and the log at once, and then removes some of the files, which thins their bundles.
    async fn save_burst(&self, client: &Client, prefix: &str) -> Result<()> {
        let names = Vec::from_iter((0..BURST_FILES).map(|number| format!("{prefix}-{number}")));
        let log = client.open(LOG).await?;
        let opened = join_all(names.iter().map(|name| self.create_and_open(client, name))).await;
        let saves =
            names.iter().zip(opened).map(async |(name, handle)| self.fill(client, name, handle?).await);
        let (saved, appended) = tokio::join!(biased; join_all(saves), self.append_through(client, log));
        saved.into_iter().collect::<Result<()>>().and(appended)?;

        for name in names.iter().filter(|_| fastrand::bool()) {
            if self.files.lock().get(name).is_some_and(File::is_settled) {
                self.remove(client, name).await?;
            }
        }
        Ok(())
    }

    /// Makes a file that is in doubt from the start, so that no other step changes it before it is filled.
    async fn create_and_open(&self, client: &Client, name: &str) -> Result<u64> {
        let bytes = random_bytes(fastrand::u64(..), fastrand::usize(1..MAX_SMALL_BYTES));
        self.with(name, |file| *file = File { doubt: Some(bytes), may_be_absent: true, ..File::default() });
        client.create(name).await?;
        self.with(name, |file| file.may_be_absent = false);
        client.open(name).await
    }

    async fn fill(&self, client: &Client, name: &str, handle: u64) -> Result<()> {
        let bytes = self.with(name, |file| file.doubt.clone().unwrap());
        client.write(handle, 0, &bytes).await.and(client.0.release(handle).await)?;
        self.with(name, |file| file.bytes = file.doubt.take().unwrap());
        Ok(())
    }

    async fn overwrite(&self, client: &Client, name: &str) -> Result<()> {
        let bytes = random_bytes(fastrand::u64(..), fastrand::usize(1..MAX_WRITE_BYTES));
        let offset = self.with(name, |file| {
            let offset = fastrand::usize(..=file.bytes.len());
            let mut after = file.bytes.clone();
            after.resize(after.len().max(offset + bytes.len()), 0);
            after[offset..offset + bytes.len()].copy_from_slice(&bytes);
            file.doubt = Some(after);
            offset
        });
        let handle = client.open(name).await?;
        let write = async {
            let (first, second) = bytes.split_at(fastrand::usize(..bytes.len()));
            client.write(handle, offset, first).await?;
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..1500))).await;
            client.write(handle, offset + first.len(), second).await
        };
        write.await.and(client.0.release(handle).await)?;
        self.with(name, |file| file.bytes = file.doubt.take().unwrap());
        Ok(())
    }

    async fn remove(&self, client: &Client, name: &str) -> Result<()> {
        self.with(name, |file| file.may_be_absent = true);
        client.remove(name).await?;
        self.files.lock().remove(name);
        Ok(())
    }

    async fn append(&self, client: &Client) -> Result<()> {
        self.append_through(client, client.open(LOG).await?).await
    }

    async fn append_through(&self, client: &Client, handle: u64) -> Result<()> {
        let number = self.records.lock().len();
        self.records.lock().push(false);
        client
            .0
            .write(&mut cx(), handle, Placement::End, &(number as u64).to_le_bytes())
            .await
            .and(client.0.release(handle).await)?;
        self.records.lock()[number] = true;
        Ok(())
    }

    /// No new change begins while a file is being read.
    async fn read(&self, client: &Client, name: &str) -> Result<()> {
        let File { bytes: old, doubt, .. } = self.with(name, |file| {
            file.readers += 1;
            file.clone()
        });
        if fastrand::u8(..4) == 0
            && let Ok(attr) = client.stat(name).await
        {
            // The archiver may keep getting in its way.
            let _ = client.0.recall(attr.id).await;
        }
        let found = client.load(name).await;
        self.with(name, |file| file.readers -= 1);
        let found = found?;
        let new = doubt.as_ref().unwrap_or(&old);
        let is_possible = |(at, byte): (usize, &u8)| [old.get(at), new.get(at)].contains(&Some(byte));
        if found.len() < old.len() {
            self.world.violate(
                Checker::AcknowledgedDataSurvives,
                format!("{name} has {} of {} bytes", found.len(), old.len()),
            );
        } else if found != *new && !found.iter().enumerate().all(is_possible) {
            self.world
                .violate(Checker::ReadsAreRight, format!("{name} has bytes that were never written there"));
        }
        Ok(())
    }

    /// What the files that no change is touching hold. None begins on them until `work` is done.
    pub async fn pinned<T>(&self, work: impl Future<Output = T>) -> (T, BTreeMap<String, Vec<u8>>) {
        let mut files = BTreeMap::new();
        for (name, file) in
            self.files.lock().iter_mut().filter(|(_, file)| file.doubt.is_none() && !file.may_be_absent)
        {
            file.readers += 1;
            files.insert(name.clone(), file.bytes.clone());
        }
        let outcome = work.await;
        for name in files.keys() {
            self.with(name, |file| file.readers -= 1);
        }
        (outcome, files)
    }

    /// Once every fault has ended.
    pub async fn check_all(&self, client: &Client) {
        let lost = |name: &str, error: Error| {
            self.world.violate(Checker::AcknowledgedDataSurvives, format!("{name}: {error}"))
        };
        let files = self.files.lock().clone();
        for (name, file) in files {
            match self.read(client, &name).await {
                Err(error) if !(file.may_be_absent && error.errno() == libc::ENOENT) => lost(&name, error),
                _ => {}
            }
        }
        let log = match client.load(LOG).await {
            Ok(log) => log,
            Err(error) => return lost(LOG, error),
        };
        let records = self.records.lock().clone();
        let count =
            |number: usize| log.chunks(8).filter(|record| **record == (number as u64).to_le_bytes()).count();
        if (0..records.len()).map(count).sum::<usize>() * 8 != log.len() {
            self.world.violate(Checker::ReadsAreRight, "the log has bytes that were never sent".into());
        }
        for (number, acknowledged) in records.into_iter().enumerate() {
            match count(number) {
                0 if acknowledged => self
                    .world
                    .violate(Checker::AcknowledgedDataSurvives, format!("record {number} is not in the log")),
                2.. => self
                    .world
                    .violate(Checker::MutationsApplyOnce, format!("record {number} is in the log twice")),
                _ => {}
            }
        }
    }
}
