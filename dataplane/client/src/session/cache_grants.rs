//! The answers that a session may reuse, under leases that the volume's owner can recall.

use std::num::NonZeroUsize;

use lru::LruCache;
use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::Result,
    inode::Name,
    metadata::{Query, Reply},
};
use tokio::time::Instant;

const REMEMBERED_QUESTIONS: NonZeroUsize = NonZeroUsize::new(8192).expect("not zero");

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Question {
    Lookup(InodeId, Name),
    Attr(InodeId),
    Map(InodeId),
}

impl Question {
    pub fn of(query: &Query) -> Option<Self> {
        Some(match query {
            Query::Lookup { parent, name } => Self::Lookup(*parent, name.clone()),
            Query::GetAttr(inode) => Self::Attr(*inode),
            Query::Map { inode, offset: 0 } => Self::Map(*inode),
            _ => return None,
        })
    }
}

#[derive(Clone)]
pub struct Answer {
    pub reply: Result<Reply>,
    pub leased_until: Instant,
    pub cache_until: Instant,
}

pub enum Found {
    Answer(Box<Answer>),
    /// It has been asked before, so a lease in this epoch is likely to pay.
    Repeated(u64),
    New,
}

pub struct CacheGrants {
    pub epoch: u64,
    answers: LruCache<Question, Option<Box<Answer>>>,
    /// While a task is watching for a recall: when the last lease ends.
    watched_until: Option<Instant>,
}

impl Default for CacheGrants {
    fn default() -> Self {
        Self { epoch: 0, answers: LruCache::new(REMEMBERED_QUESTIONS), watched_until: None }
    }
}

impl CacheGrants {
    pub fn find(&mut self, question: &Question) -> Found {
        match self.answers.get(question) {
            Some(Some(answer)) if answer.leased_until > Instant::now() => Found::Answer(answer.clone()),
            Some(_) => Found::Repeated(self.epoch),
            None => {
                self.answers.put(question.clone(), None);
                Found::New
            }
        }
    }

    /// Returns whether the caller must start watching. An answer that a recall has overtaken is not kept.
    pub fn keep(&mut self, epoch: u64, question: Question, answer: Answer) -> bool {
        if epoch != self.epoch {
            return false;
        }
        let was_watched = self.watched_until.is_some();
        self.watched_until = self.watched_until.max(Some(answer.leased_until));
        self.answers.put(question, Some(answer.into()));
        !was_watched
    }

    /// Takes the outcome of a watch, and returns whether to watch again.
    pub fn watched(&mut self, is_recalled: Option<bool>) -> bool {
        let is_held = self.watched_until.is_some_and(|until| until > Instant::now());
        if is_recalled == Some(false) && is_held {
            return true;
        }
        self.answers.iter_mut().for_each(|(_, answer)| *answer = None);
        if is_recalled == Some(true) {
            self.epoch += 1;
        } else {
            self.watched_until = None;
        }
        self.watched_until.is_some()
    }
}
