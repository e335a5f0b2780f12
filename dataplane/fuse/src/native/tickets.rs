//! The tickets that have been issued for a connection's open files.
//!
//! A ticket is asked for through the open file, so whoever has one has passed the kernel's checks. It ends with the file.
//! A successor knows none of its predecessor's tickets, and callers ask again.

use std::{collections::HashMap, sync::Arc};

use millrace_client::{
    error::{Error, Result},
    fs::{FileSystem, NativeAccess},
};
use parking_lot::RwLock;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio_util::sync::CancellationToken;

/// By handle.
#[derive(Default)]
pub struct Tickets(RwLock<HashMap<u64, Arc<Grant>>>);

pub struct Grant {
    secret: u64,
    access: NativeAccess,
    revoked: CancellationToken,
    /// Read-locked while a write is being accepted.
    accepting: tokio::sync::RwLock<()>,
}

impl Grant {
    /// Runs `accept`, which waits only before it has any effect, unless the ticket is revoked first.
    pub async fn unless_revoked<T>(&self, accept: impl Future<Output = T>) -> Option<T> {
        let _accepting = self.accepting.read().await;
        self.revoked.run_until_cancelled(accept).await
    }
}

impl Tickets {
    /// Returns the secret of the handle's ticket, or zero if it can have none.
    pub fn issue(&self, fs: &FileSystem, handle: u64) -> Result<u64> {
        let access = fs.native_access(handle)?;
        if access == NativeAccess::Nothing {
            return Ok(0);
        }
        fs.check_each_read(handle);
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty())
            .map_err(|error| Error::from_errno(error.raw_os_error()))?;
        let secret = u64::from_ne_bytes(random).max(1);
        let grant =
            Grant { secret, access, revoked: CancellationToken::new(), accepting: Default::default() };
        Ok(self.0.write().entry(handle).or_insert(Arc::new(grant)).secret)
    }

    pub fn find(&self, handle: u64, secret: u64, access: NativeAccess) -> Option<Arc<Grant>> {
        self.0.read().get(&handle).filter(|grant| grant.secret == secret && grant.access == access).cloned()
    }

    /// Ends a ticket to write, and returns once none of its writes can be accepted. A `close` comes after this, and so
    /// covers every write, even those that a killed process left in its ring. Others who have the file open ask again.
    pub async fn stop_writes(&self, handle: u64) {
        let grant = self.0.read().get(&handle).filter(|grant| grant.access == NativeAccess::Write).cloned();
        if let Some(grant) = grant {
            grant.revoked.cancel();
            drop(grant.accepting.write().await);
            let mut grants = self.0.write();
            if grants.get(&handle).is_some_and(|known| Arc::ptr_eq(known, &grant)) {
                grants.remove(&handle);
            }
        }
    }

    /// Ends the ticket of a file that nobody has open any more.
    pub async fn end(&self, handle: u64) {
        self.stop_writes(handle).await;
        self.0.write().remove(&handle);
    }
}
