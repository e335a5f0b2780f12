//! Following the watched keys, through the table `news` and the notification that comes with each of its rows.
//!
//! A pooler passes no notifications on, so behind one the table is asked several times a second. Only a few processes
//! of a pool watch the engine, and an empty answer costs the same whatever the pool's size.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_protocol::error::Result;
use tokio::time::{sleep, timeout};

use super::{CONNECT_TIMEOUT, connection::Connection, connections::Connections, failed, reads};
use crate::{Position, Watch, Writes, keys, unavailable};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long the server has to send every watched key.
const LOAD_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct PostgresWatch {
    connections: Arc<Connections>,
    following: Option<Following>,
}

struct Following {
    connection: Connection,
    position: Position,
}

impl PostgresWatch {
    pub fn new(connections: Arc<Connections>) -> Self {
        Self { connections, following: None }
    }

    /// Begins to listen, and then reads every watched key. Those that change meanwhile are read again with the news.
    async fn begin(&self) -> Result<(Following, Writes)> {
        let connection = self.connections.connect().await?;
        if connection.is_direct {
            let listen = format!("LISTEN {}", connection.schema);
            connection.client.batch_execute(&listen).await.map_err(failed)?;
        }
        let position = reads::position(&connection).await.map_err(failed)?;
        let scans = keys::watched().map(|range| (range, usize::MAX));
        let found = reads::scan_many(&connection, &scans).await.map_err(failed)?;
        let writes = found.into_iter().flatten().map(|(key, value)| (key, Some(value))).collect();
        Ok((Following { connection, position }, writes))
    }
}

#[async_trait]
impl Watch for PostgresWatch {
    async fn changed(&mut self) {
        match &self.following {
            Some(Following { connection, .. }) if connection.is_direct => {
                connection.notified.notified().await
            }
            Some(_) => sleep(POLL_INTERVAL).await,
            None => {}
        }
    }

    async fn catch_up(&mut self) -> Result<Writes> {
        let late = |_| unavailable("PostgreSQL did not answer in time");
        let (following, mut writes) = match self.following.take() {
            Some(following) => (following, Writes::new()),
            None => timeout(CONNECT_TIMEOUT + LOAD_TIMEOUT, self.begin()).await.map_err(late)??,
        };
        let Following { connection, position } = self.following.insert(following);

        if self.connections.is_superseded(connection) {
            return Err(unavailable("PostgreSQL has restarted or failed over"));
        }
        let news = reads::changes(connection, position, reads::Among::Watched);
        let news = timeout(super::REQUEST_TIMEOUT, news).await.map_err(late)?.map_err(failed)?;
        let news = news.ok_or_else(|| unavailable("PostgreSQL no longer has the latest changes"))?;
        *position = news.until;
        writes.extend(news.writes);
        Ok(writes)
    }
}
