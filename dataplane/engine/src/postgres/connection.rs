//! One connection to a PostgreSQL server, made only if that server is fit for a pool's metadata.

use std::{future::poll_fn, sync::Arc, time::SystemTime};

use millrace_protocol::error::Result;
use tokio::{net::TcpStream, sync::Notify};
use tokio_postgres::{
    AsyncMessage, Client, Row,
    tls::MakeTlsConnect,
    types::{ToSql, Type},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Outcome, failed,
    settings::{Access, Host},
};
use crate::unavailable;

const SERVER: &str = "
    SELECT pg_postmaster_start_time(), inet_client_port(), current_setting('fsync') = 'on',
        current_setting('transaction_read_only') = 'on'";
/// Only a connection that has a session to itself may set these.
const SESSION: &str = "SET default_transaction_isolation = 'read committed'; SET statement_timeout = '4s'";

pub(super) type Argument<'a> = (&'a (dyn ToSql + Sync), Type);

/// A connection to a primary that flushes its commits.
pub(super) struct Connection {
    pub client: Client,
    /// Whether it is sure to lead straight to the server. Through a pooler, each transaction may get another session.
    pub is_direct: bool,
    /// Is woken by each notification, and when the connection ends.
    pub notified: Arc<Notify>,
    /// When the server started, which tells it from any other.
    pub started: SystemTime,
    /// The pool's schema, quoted.
    pub schema: String,
    _task: AbortOnDropHandle<()>,
}

impl Connection {
    /// Connects to one host. The pool's tables and the server's timeline have yet to be checked.
    pub async fn open(access: &Access, host: &Host, schema: String) -> Result<Self> {
        let stream = TcpStream::connect((&*host.address, host.port)).await.map_err(failed)?;
        stream.set_nodelay(true).map_err(failed)?;
        let own_port = stream.local_addr().map_err(failed)?.port();
        let tls = MakeTlsConnect::<TcpStream>::make_tls_connect(&mut access.tls.clone(), &host.name);
        let connected = access.config.connect_raw(stream, tls.map_err(failed)?).await;
        let (client, mut connection) = connected.map_err(failed)?;

        let notified = Arc::new(Notify::new());
        let notify = notified.clone();
        let _task = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notification(_) = message {
                    notify.notify_one();
                }
            }
            notify.notify_one();
        }));

        let server = client.query_typed_one(SERVER, &[]).await.map_err(failed)?;
        if server.try_get(3).map_err(failed)? {
            return Err(unavailable("PostgreSQL is read-only, as a standby is"));
        }
        if !server.try_get::<_, bool>(2).map_err(failed)? {
            return Err(unavailable(
                "PostgreSQL runs with fsync off, and could lose what it has acknowledged: turn that on",
            ));
        }
        let is_direct = server.try_get::<_, Option<i32>>(1).map_err(failed)? == Some(own_port.into());
        if is_direct {
            client.batch_execute(SESSION).await.map_err(failed)?;
        }
        let started = server.try_get(0).map_err(failed)?;
        Ok(Self { client, is_direct, notified, started, schema, _task })
    }

    /// Calls one of the functions of `functions.sql`, in one round trip and with no prepared statement.
    pub async fn call(&self, function: &str, arguments: &[Argument<'_>]) -> Outcome<Vec<Row>> {
        let mut all: Vec<Argument> = vec![(&self.started, Type::TIMESTAMPTZ)];
        all.extend_from_slice(arguments);
        let places: Vec<String> = (1..=all.len()).map(|number| format!("${number}")).collect();
        let query = format!("SELECT * FROM {}.millrace_{function}({})", self.schema, places.join(","));
        self.client.query_typed(&query, &all).await
    }

    /// Calls a function that returns one value. PostgreSQL gives such a call exactly one row.
    pub async fn value<T>(&self, function: &str, arguments: &[Argument<'_>]) -> Outcome<T>
    where
        T: tokio_postgres::types::FromSqlOwned,
    {
        self.call(function, arguments).await?[0].try_get(0)
    }
}
