//! The objects beneath one prefix of a bucket, and the key that opens them.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use millrace_core::{record, size};
use millrace_objectstore::s3::{Settings, Vault};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{
    crypto::{FRAME_BYTES, Master, SEALED_FRAME_BYTES, Salt, random, sealed_len},
    head::{Head, Summary},
    rows::{PackId, Span},
};

/// The variable, and the key of a Secret, that has the key.
pub const KEY_NAME: &str = "MILLRACE_BACKUP_KEY";
pub const BACKUPS: &str = "backups/";
pub const RUNNING: &str = "running/";
pub const PACKS: &str = "packs/";
const LEAST_KEY_CHARS: usize = 16;

/// An object is missing, or is not what was written.
#[derive(Debug, thiserror::Error)]
#[error("the object {location} {what}: an earlier backup may still be whole")]
pub struct Damaged {
    location: String,
    what: &'static str,
}

/// A head as it is stored. The record's own checksum tells damage from a wrong key.
#[derive(Serialize, Deserialize)]
struct Envelope {
    salt: Salt,
    /// With the object's name, it gives the head a key of its own each time that it is written.
    version: Salt,
    sealed: ByteBuf,
}

#[derive(Clone)]
pub struct Repository {
    pub(crate) vault: Arc<Vault>,
    secret: Arc<str>,
    masters: Arc<Mutex<HashMap<Salt, Master>>>,
}

/// A head, with what reads its packs.
#[derive(Clone)]
pub struct Opened {
    pub repository: Repository,
    pub master: Master,
    pub head: Arc<Head>,
}

impl PackId {
    pub fn key(self) -> String {
        format!("{PACKS}{:016x}-{}", self.run, self.index)
    }

    /// From a name in the folder of packs.
    pub fn parse(name: &str) -> Option<Self> {
        let (run, index) = name.split_once('-')?;
        Some(Self { run: u64::from_str_radix(run, 16).ok()?, index: index.parse().ok()? })
    }
}

impl Repository {
    /// Checks the settings, and sends nothing yet. The key is among their secrets.
    pub fn new(settings: Settings) -> Result<Self> {
        let advice =
            "`openssl rand -hex 32` makes one; keep a copy, since nothing can be restored without it";
        let secret = settings
            .secrets
            .get(KEY_NAME)
            .with_context(|| format!("give the key as {KEY_NAME}: {advice}"))?;
        ensure!(
            secret.chars().count() >= LEAST_KEY_CHARS,
            "{KEY_NAME} must have at least {LEAST_KEY_CHARS} characters: {advice}"
        );
        Ok(Self { vault: Arc::new(Vault::new(settings)?), secret: secret.into(), masters: Arc::default() })
    }

    pub(crate) fn master(&self, salt: Salt) -> Master {
        self.masters.lock().entry(salt).or_insert_with(|| Master::derive(&self.secret, salt)).clone()
    }

    pub(crate) fn damaged(&self, key: &str, what: &'static str) -> anyhow::Error {
        Damaged { location: self.vault.url_of(key), what }.into()
    }

    fn explain(&self, key: &str, error: io::Error) -> anyhow::Error {
        match error.kind() {
            io::ErrorKind::NotFound => self.damaged(key, "is missing or cut short"),
            _ => anyhow::Error::new(error).context(format!("cannot read {}", self.vault.url_of(key))),
        }
    }

    /// The names in a folder, in order, without those of strays such as a console's marker of the folder.
    pub(crate) async fn names(&self, folder: &str) -> Result<Vec<String>> {
        let objects = self.vault.list(folder).await?;
        let is_own = |name: &&str| {
            name.len() >= 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
        };
        Ok(objects
            .keys()
            .filter_map(|key| key.strip_prefix(folder))
            .filter(is_own)
            .map(String::from)
            .collect())
    }

    /// Stores an object, and reads it back.
    pub(crate) async fn put(&self, key: &str, bytes: Bytes, locked_until_s: Option<u64>) -> Result<()> {
        let stored = self.vault.put(key, bytes.clone(), locked_until_s).await;
        stored.with_context(|| format!("cannot write {}", self.vault.url_of(key)))?;
        let found = self
            .vault
            .get(key)
            .await
            .with_context(|| format!("cannot read {} back", self.vault.url_of(key)))?;
        ensure!(found == bytes, "the server gave other bytes back for {}", self.vault.url_of(key));
        Ok(())
    }

    pub(crate) async fn write_head(&self, key: &str, master: &Master, head: &Head) -> Result<()> {
        let version: Salt = random();
        let sealed = master.seal(&format!("{key} {}", hex::encode(version)), &record::stored(head));
        let envelope = Envelope { salt: master.salt, version, sealed: sealed.into() };
        self.put(
            key,
            record::stored(&envelope).into(),
            Some(head.locked_until_s).filter(|until_s| *until_s > 0),
        )
        .await
    }

    pub(crate) async fn read_head(&self, key: &str) -> Result<Opened> {
        let stored = self.vault.get(key).await.map_err(|error| self.explain(key, error))?;
        let Envelope { salt, version, sealed } =
            record::decode(&stored).map_err(|_| self.damaged(key, "is damaged"))?;
        let master = self.master(salt);
        let plain =
            master.open(&format!("{key} {}", hex::encode(version)), 0, &sealed).with_context(|| {
                format!("{KEY_NAME} is not the key that {} was written with", self.vault.url_of(key))
            })?;
        let head = record::decode(&plain)
            .map_err(|_| self.damaged(key, "is damaged, or is from a later version"))?;
        Ok(Opened { repository: self.clone(), master, head: Arc::new(head) })
    }

    /// The backups' names, oldest first. It fails if there are none, since the URL is then likely to be wrong.
    pub(crate) async fn some_backups(&self) -> Result<Vec<String>> {
        let names = self.names(BACKUPS).await?;
        ensure!(!names.is_empty(), "{} has no backup: check the URL", self.vault.location());
        Ok(names)
    }

    /// The backup of a name, or the newest.
    pub(crate) async fn choose(&self, name: Option<&str>) -> Result<(String, Opened)> {
        let mut names = self.some_backups().await?;
        names.retain(|found| name.is_none_or(|name| found == name));
        let name = names.pop().with_context(|| {
            format!("there is no backup {}: `millrace offsite list` shows them", name.unwrap_or_default())
        })?;
        let opened = self.read_head(&format!("{BACKUPS}{name}")).await?;
        Ok((name, opened))
    }

    /// The same, but it does not choose between volumes. The newest backup can be of a claim that was made again, empty.
    pub(crate) async fn choose_to_restore(&self, name: Option<&str>) -> Result<(String, Opened)> {
        if name.is_none() {
            let mut newest = BTreeMap::new();
            for name in self.some_backups().await? {
                let head = match self.read_head(&format!("{BACKUPS}{name}")).await {
                    Err(error) if error.is::<Damaged>() => continue,
                    read => read?.head,
                };
                let described =
                    format!("{name} ({} in {} inodes)", size::in_full(head.totals.bytes), head.totals.inodes);
                newest.insert((head.provenance.pool.uuid, head.provenance.original), described);
            }
            let mut choices = Vec::from_iter(newest.into_values());
            choices.sort();
            ensure!(
                choices.len() <= 1,
                "{} has backups of several volumes, whose newest are {}: name one with --backup, or a Restore's spec.backup",
                self.vault.location(),
                choices.join(", ")
            );
        }
        self.choose(name).await
    }

    /// Every backup, oldest first. One whose head is damaged is an error in its place.
    pub async fn list(&self) -> Result<Vec<Result<Summary>>> {
        let mut found = Vec::new();
        for name in self.some_backups().await? {
            match self.read_head(&format!("{BACKUPS}{name}")).await {
                Err(error) if !error.is::<Damaged>() => return Err(error),
                read => found.push(read.map(|opened| opened.head.summary(&name))),
            }
        }
        Ok(found)
    }

    /// Reads and verifies some bytes of a pack whose size is known.
    pub(crate) async fn read(
        &self,
        master: &Master,
        pack_len: u32,
        Span { pack, start, len }: Span,
    ) -> Result<Bytes> {
        let key = pack.key();
        let start = u64::from(start);
        let end = start + u64::from(len);
        let first = start / FRAME_BYTES;
        let frames = end.div_ceil(FRAME_BYTES);
        let range = first * SEALED_FRAME_BYTES..sealed_len(pack_len.into()).min(frames * SEALED_FRAME_BYTES);
        if end > pack_len.into() || range.is_empty() {
            return Err(self.damaged(&key, "is not among the backup's"));
        }

        let sealed = self.vault.get_range(&key, range).await.map_err(|error| self.explain(&key, error))?;
        let plain = master.open(&key, first, &sealed).ok_or_else(|| self.damaged(&key, "is damaged"))?;
        let skipped = (start - first * FRAME_BYTES) as usize;
        Ok(Bytes::from(plain).slice(skipped..skipped + len as usize))
    }
}

impl Opened {
    pub async fn read(&self, span: Span) -> Result<Bytes> {
        let pack_len = self.head.packs.get(&span.pack).map_or(0, |pack| pack.len);
        self.repository.read(&self.master, pack_len, span).await
    }
}
