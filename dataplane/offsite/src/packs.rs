//! Filling a run's packs, and sending them while the next is filled.

use std::collections::BTreeMap;

use anyhow::Result;
use millrace_core::{checksum::crc32c, clock::unix_seconds};
use tokio::task::JoinSet;

use crate::{
    crypto::{Master, sealed_len},
    head::Pack,
    repository::{PACKS, Repository},
    rows::{PackId, Span},
};

const PACK_BYTES: usize = 32 << 20;
const IN_FLIGHT: usize = 3;

pub struct PackWriter {
    pub repository: Repository,
    pub master: Master,
    /// Those of the run's parent, and its own.
    pub packs: BTreeMap<PackId, Pack>,
    pub sent_bytes: u64,
    /// How long Object Lock must keep a backup, in seconds.
    lock_s: Option<u64>,
    current: PackId,
    buffer: Vec<u8>,
    sending: JoinSet<Result<()>>,
}

impl PackWriter {
    pub fn new(
        repository: Repository,
        master: Master,
        run: u64,
        packs: BTreeMap<PackId, Pack>,
        lock_s: Option<u64>,
    ) -> Self {
        let current = PackId { run, index: 0 };
        Self {
            repository,
            master,
            packs,
            sent_bytes: 0,
            lock_s,
            current,
            buffer: Vec::new(),
            sending: JoinSet::new(),
        }
    }

    /// Until when to lock a pack. It is twice as long as a backup needs, so that most backups need not extend it.
    pub fn lock_end_s(&self) -> Option<u64> {
        self.lock_s.map(|lock_s| unix_seconds() + 2 * lock_s)
    }

    /// Adds bytes to a pack. They are not in the bucket before the next `flush`.
    pub async fn append(&mut self, parts: &[impl AsRef<[u8]>]) -> Result<Span> {
        let len: usize = parts.iter().map(|part| part.as_ref().len()).sum();
        if self.buffer.len() + len > PACK_BYTES {
            self.send().await?;
        }
        let span = Span { pack: self.current, start: self.buffer.len() as u32, len: len as u32 };
        for part in parts {
            self.buffer.extend_from_slice(part.as_ref());
        }
        Ok(span)
    }

    pub fn retain(&mut self, span: Span) {
        self.packs.entry(span.pack).or_default().used_bytes += u64::from(span.len);
    }

    pub fn release(&mut self, span: Span) {
        self.packs.entry(span.pack).or_default().used_bytes -= u64::from(span.len);
    }

    async fn send(&mut self) -> Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let plain = std::mem::take(&mut self.buffer);
        let locked_until_s = self.lock_end_s();
        let pack = self.packs.entry(self.current).or_default();
        pack.len = plain.len() as u32;
        pack.locked_until_s = locked_until_s.unwrap_or(0);
        self.sent_bytes += plain.len() as u64;

        let key = self.current.key();
        let master = self.master.clone();
        let repository = self.repository.clone();
        self.current.index += 1;
        self.sending.spawn(async move {
            let name = key.clone();
            let sealed = tokio::task::spawn_blocking(move || master.seal(&name, &plain)).await?;
            repository.put(&key, sealed.into(), locked_until_s).await
        });
        self.await_fewer_than(IN_FLIGHT).await
    }

    async fn await_fewer_than(&mut self, count: usize) -> Result<()> {
        while self.sending.len() >= count
            && let Some(sent) = self.sending.join_next().await
        {
            sent??;
        }
        Ok(())
    }

    /// Fails unless the bucket has every pack that is in use. Only those that it has replaced are read.
    pub async fn check(&mut self) -> Result<()> {
        let listed = self.repository.vault.list(PACKS).await?;
        for (id, pack) in self.packs.iter_mut().filter(|(_, pack)| pack.used_bytes > 0) {
            let key = id.key();
            let object = listed
                .get(&key)
                .filter(|object| object.size.is_none_or(|size| size == sealed_len(pack.len.into())));
            let object = object.ok_or_else(|| self.repository.damaged(&key, "is missing or cut short"))?;
            let tag = crc32c(object.etag.as_deref().unwrap_or_default().as_bytes());
            if pack.tag.is_some_and(|known| known != tag) {
                let whole = Span { pack: *id, start: 0, len: pack.len };
                self.repository.read(&self.master, pack.len, whole).await?;
            }
            pack.tag = Some(tag);
        }
        Ok(())
    }

    /// Ends the current pack, and returns once all are in the bucket.
    pub async fn flush(&mut self) -> Result<()> {
        self.send().await?;
        self.await_fewer_than(1).await
    }
}
