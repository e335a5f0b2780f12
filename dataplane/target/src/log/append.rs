//! Group commit: the shards that arrive during one write and flush of the log share the next.

use std::{collections::VecDeque, sync::Arc};

use millrace_core::buffer::Buffer;
use millrace_protocol::target::Error;
use tokio::sync::oneshot;

use super::{
    Log, SHARDS,
    index::Head,
    record::{Placed, Record},
};
use crate::slot_table::SlotLock;

/// The most that one write takes. A larger one would delay its first shards for little gain.
const MAX_BATCH_BYTES: u64 = 2 << 20;

/// A shard on its way to the drive. It carries its slot's lock, which so outlasts a caller that goes away.
pub(crate) struct NewShard {
    pub record: Record,
    pub bytes: Buffer,
    pub lock: SlotLock,
}

pub(crate) enum Appended {
    Durable,
    /// The log has no trace of the shard, which must go to its blob's file.
    Declined(NewShard),
}

struct Waiting {
    shard: NewShard,
    reply: oneshot::Sender<Appended>,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: VecDeque<Waiting>,
    /// Whether a task is writing. It ends when nothing is waiting.
    has_writer: bool,
}

impl Log {
    /// Adds a shard whose blob has no record.
    pub async fn append(self: &Arc<Self>, shard: NewShard) -> Result<Appended, Error> {
        let (reply, replied) = oneshot::channel();
        let had_writer = {
            let mut queue = self.queue.lock();
            queue.waiting.push_back(Waiting { shard, reply });
            std::mem::replace(&mut queue.has_writer, true)
        };
        if !had_writer {
            tokio::spawn(self.clone().write_all_waiting());
        }

        let appended = replied.await.map_err(|_| Error::Unavailable("the drive is closing".into()))?;
        if matches!(appended, Appended::Declined(_)) {
            self.failure.check()?;
        }
        Ok(appended)
    }

    async fn write_all_waiting(self: Arc<Self>) {
        while let Some(first_bytes) = self.next_record_bytes() {
            match self.find_room(first_bytes).await {
                Some(head) => self.write_batch(head).await,
                None => decline(self.take_batch(u64::MAX)),
            }
        }
    }

    /// The size of the first record that is waiting. After `None`, the next append starts another writer.
    fn next_record_bytes(&self) -> Option<u64> {
        let mut queue = self.queue.lock();
        queue.has_writer = !queue.waiting.is_empty();
        queue.waiting.front().map(|waiting| waiting.shard.record.stored_bytes())
    }

    async fn find_room(&self, bytes: u64) -> Option<Head> {
        self.failure.check().ok()?;
        if let Some(head) = self.index.lock().head_with_room(bytes) {
            return Some(head);
        }
        self.grow().await;
        self.index.lock().head_with_room(bytes)
    }

    fn take_batch(&self, mut room_bytes: u64) -> Vec<Waiting> {
        let mut queue = self.queue.lock();
        let mut batch = Vec::new();
        while let Some(next) =
            queue.waiting.pop_front_if(|next| next.shard.record.stored_bytes() <= room_bytes)
        {
            room_bytes -= next.shard.record.stored_bytes();
            batch.push(next);
        }
        batch
    }

    async fn write_batch(&self, head: Head) {
        let batch = self.take_batch(head.room_bytes().min(MAX_BATCH_BYTES));
        debug_assert!(!batch.is_empty(), "every segment has room for the largest record");
        let batch_bytes: u64 = batch.iter().map(|waiting| waiting.shard.record.stored_bytes()).sum();
        let mut pages = Buffer::new(batch_bytes as usize);
        pages.set_len(0);
        let mut offsets = Vec::with_capacity(batch.len());
        for Waiting { shard, .. } in &batch {
            offsets.push(head.offset + pages.len() as u64);
            shard.record.encode(&shard.bytes, &mut pages);
        }

        let file = &*head.segment.file;
        let is_written = file.write(head.offset, [pages, Buffer::new(0)]).await.is_ok();
        let is_durable = is_written && self.failure.flush(file).await.is_ok();
        let Err(batch) = self.acknowledge(is_durable, &head, &offsets, batch) else { return };

        self.index.lock().retire(&head.segment);
        // A record that did land would come back at the next start, in place of whatever its slot had by then. If it
        // cannot be erased, the drive has failed, and `append` says so.
        let _ = self.erase_at(&head.segment, offsets).await;
        decline(batch);
    }

    /// Indexes a batch's records and tells their writers, or gives the batch back. Its segment can have been retired
    /// during the write, and then deleted for being empty.
    fn acknowledge(
        &self,
        is_durable: bool,
        head: &Head,
        offsets: &[u64],
        batch: Vec<Waiting>,
    ) -> Result<(), Vec<Waiting>> {
        let mut index = self.index.lock();
        if !is_durable || !index.has_segment(&head.segment) {
            return Err(batch);
        }

        SHARDS.with(["appended"]).inc_by(batch.len() as u64);
        index.advance_head(batch.iter().map(|waiting| waiting.shard.record.stored_bytes()).sum());
        let mut replies = Vec::with_capacity(batch.len());
        for (&offset, Waiting { shard, reply }) in offsets.iter().zip(batch) {
            index.insert(&head.segment, Placed { offset, record: shard.record });
            drop(shard.lock);
            replies.push(reply);
        }
        if index.wants_spare() {
            self.upkeep_wanted.notify_one();
        }
        drop(index);
        for reply in replies {
            let _ = reply.send(Appended::Durable);
        }
        Ok(())
    }
}

fn decline(batch: Vec<Waiting>) {
    SHARDS.with(["declined"]).inc_by(batch.len() as u64);
    for Waiting { shard, reply } in batch {
        let _ = reply.send(Appended::Declined(shard));
    }
}
