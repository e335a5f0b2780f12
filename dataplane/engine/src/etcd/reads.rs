//! Reading keys and ranges, several to a request.

use std::ops::Range;

use etcd_client::{Client, GetOptions, Txn, TxnOp, TxnOpResponse};
use millrace_protocol::error::Result;

use super::members::Members;
use crate::{Key, Value, unavailable};

impl Members {
    /// The entries that one read finds. With no options, it reads just the key.
    pub async fn range(&self, key: Key, options: Option<GetOptions>) -> Result<Vec<(Key, Value)>> {
        let get = async |client: Client| {
            client.kv_client().max_decoding_message_size(usize::MAX).get(key, options).await
        };
        Ok(self.call(get).await?.take_kvs().into_iter().map(|entry| entry.into_key_value()).collect())
    }

    /// One answer for each read, all of one instant.
    pub async fn ranges(&self, reads: Vec<(Key, Option<GetOptions>)>) -> Result<Vec<Vec<(Key, Value)>>> {
        match &reads[..] {
            [] => return Ok(Vec::new()),
            [(key, options)] => return Ok(vec![self.range(key.clone(), options.clone()).await?]),
            _ => {}
        }
        let count = reads.len();
        let txn = Txn::new()
            .and_then(Vec::from_iter(reads.into_iter().map(|(key, options)| TxnOp::get(key, options))));
        let get =
            async |client: Client| client.kv_client().max_decoding_message_size(usize::MAX).txn(txn).await;
        let reply = self.call(get).await?;
        let entries = |reply| match reply {
            TxnOpResponse::Get(mut found) => {
                Some(found.take_kvs().into_iter().map(|entry| entry.into_key_value()).collect())
            }
            _ => None,
        };
        let found: Vec<_> = reply.op_responses().into_iter().map_while(entries).collect();
        if found.len() == count {
            Ok(found)
        } else {
            Err(unavailable("etcd answered a read with something else"))
        }
    }

    /// Scans each range up to a split key, and further if that finds too little. Each try begins again, so that the
    /// answer is of one instant.
    pub async fn scan_many(&self, scans: &[(Range<Key>, usize)]) -> Result<Vec<Vec<(Key, Value)>>> {
        let split_keys = self.split_keys.lock().clone();
        let mut tries = 0;
        loop {
            let ends: Vec<_> = scans.iter().map(|(range, _)| split_keys.end(range, tries)).collect();
            let read = |((range, limit), end): (&(Range<Key>, usize), &Key)| {
                // To etcd, a limit of zero is none.
                let options = GetOptions::new().with_range(end.clone()).with_limit(*limit as i64);
                (!range.is_empty() && *limit > 0).then(|| (range.start.clone(), Some(options)))
            };
            let reads: Vec<_> = scans.iter().zip(&ends).map(read).collect();
            let mut found = self.ranges(reads.iter().flatten().cloned().collect()).await?.into_iter();
            let found: Vec<_> = reads
                .iter()
                .map(|read| read.as_ref().and_then(|_| found.next()).unwrap_or_default())
                .collect();
            let mut answers = scans.iter().zip(&ends).zip(&found);
            if answers.all(|(((range, limit), end), found)| *end == range.end || found.len() == *limit) {
                return Ok(found);
            }
            tries += 1;
        }
    }
}
