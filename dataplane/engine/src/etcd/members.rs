//! Reaching etcd's members, and moving on from one that fails.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering},
    },
    time::Duration,
};

use etcd_client::{Certificate, Client, ConnectOptions, GetOptions, Identity, TlsOptions};
use millrace_protocol::error::Result;
use millrace_transport::keys::{Keys, SERVER_NAME};
use parking_lot::Mutex;

use super::paging::SplitKeys;
use crate::{decode, keys, unavailable};

/// A client for one member. Both sides prove themselves with the cluster's certificate. The connection is
/// made on first use.
pub async fn client(url: &str, keys: &Keys, timeout: Duration) -> Result<Client> {
    let tls = TlsOptions::new()
        .domain_name(SERVER_NAME)
        .ca_certificate(Certificate::from_pem(&keys.ca_pem))
        .identity(Identity::from_pem(&keys.certificate_pem, &keys.private_key_pem));
    let options = ConnectOptions::new()
        .with_tls(tls)
        .with_connect_timeout(timeout)
        .with_keep_alive(Duration::from_secs(10), timeout)
        // etcd closes a connection that keeps pinging it with no request open.
        .with_keep_alive_while_idle(false);
    Client::connect([url], Some(options)).await.map_err(unavailable)
}

/// A client for each member, and what has lately been learnt from them.
///
/// Requests stay with one member while it answers. A balanced channel would keep sending a share of them to a member
/// that is cut off.
pub(super) struct Members {
    pub clients: Vec<Client>,
    pub timeout: Duration,
    /// The index of the member that gets the next request.
    current: AtomicUsize,
    pub nearly_full: AtomicBool,
    pub split_keys: Mutex<Arc<SplitKeys>>,
    /// The revision at which the split keys that were last read had been written.
    split_keys_revision: AtomicI64,
}

/// One revision of one etcd cluster.
pub(super) struct Revision {
    pub cluster: u64,
    pub number: i64,
}

impl Members {
    /// Makes the clients, and picks the first member to use at random.
    pub async fn connect(urls: &[String], keys: &Keys, timeout: Duration) -> Result<Self> {
        let mut clients = Vec::new();
        for url in urls {
            clients.push(client(url, keys, timeout).await?);
        }
        let current =
            fastrand::choice(0..clients.len()).ok_or_else(|| unavailable("no etcd member is named"))?;

        Ok(Self {
            clients,
            timeout,
            current: current.into(),
            nearly_full: false.into(),
            split_keys: Mutex::default(),
            split_keys_revision: AtomicI64::new(0),
        })
    }

    pub async fn call<T, F>(&self, request: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, etcd_client::Error>>,
    {
        self.call_within(self.timeout, request).await
    }

    /// Makes one request, with no retry. After an error, later requests go to the next member.
    pub async fn call_within<T, F>(&self, timeout: Duration, request: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<T, etcd_client::Error>>,
    {
        let index = self.current.load(Ordering::Relaxed);
        let outcome = match tokio::time::timeout(timeout, request(self.clients[index].clone())).await {
            Ok(Err(etcd_client::Error::GRpcStatus(status))) => {
                Err(unavailable(format!("etcd: {}", status.message())))
            }
            Ok(outcome) => outcome.map_err(unavailable),
            Err(_) => Err(unavailable("etcd did not answer in time")),
        };
        if outcome.is_err() {
            let next = (index + 1) % self.clients.len();
            let _ = self.current.compare_exchange(index, next, Ordering::Relaxed, Ordering::Relaxed);
        }
        outcome
    }

    /// The cluster's current revision.
    pub async fn now(&self) -> Result<Revision> {
        let reply = self.call(async |mut client| client.get(keys::HALT, None).await).await?;
        let header = reply.header().ok_or_else(|| unavailable("etcd gave no revision"))?;
        Ok(Revision { cluster: header.cluster_id(), number: header.revision() })
    }

    /// The split keys that the last export saved or, if those have gone, the last that were seen.
    pub async fn load_split_keys(&self) -> Result<Arc<SplitKeys>> {
        // There are many, so they are sent only if they have changed.
        let changed =
            GetOptions::new().with_min_mod_revision(self.split_keys_revision.load(Ordering::Relaxed) + 1);
        let reply = self.call(async |mut client| client.get(keys::SPLIT_KEYS, Some(changed)).await).await?;
        if let Some(entry) = reply.kvs().first() {
            self.split_keys_revision.store(entry.mod_revision(), Ordering::Relaxed);
        }
        let found = decode(reply.kvs().first().map(|entry| entry.value())).ok().flatten();
        let mut split_keys = self.split_keys.lock();
        if let Some(found) = found {
            *split_keys = Arc::new(found);
        }
        Ok(split_keys.clone())
    }
}
