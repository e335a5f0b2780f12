//! Reaching a PostgreSQL server, and making sure that it is fit to hold a pool.

use std::{error::Error as StdError, fs, io, path::PathBuf, time::Duration};

use millrace_protocol::error::{Error, Result};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_postgres::{
    Client, Config, Statement,
    config::{SslMode, TargetSessionAttrs},
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

const FORMAT: i32 = 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const SESSION: &str = "
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') IN ('off', 'local');
    SET enable_bitmapscan = off; SET enable_seqscan = off; SET jit = off; SET statement_timeout = '4s'";

/// The library keeps the server's own words in the error's sources.
pub(super) fn failed(error: impl StdError) -> Error {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    Error::Unavailable(causes.fold(format!("PostgreSQL: {error}"), |text, cause| format!("{text}: {cause}")))
}

#[derive(Clone)]
pub struct Settings {
    /// Holds `uri`, and perhaps `ca.crt`. It is read for each connection, so a password can change.
    pub folder: PathBuf,
    /// Where the pool's tables are.
    pub schema: String,
    /// Whether to go on after a failover to an asynchronous standby, as long as no loss is seen.
    pub accepts_asynchronous_failover: bool,
}

pub(super) struct Connection {
    pub client: Client,
    pub get: Statement,
    pub get_many: Statement,
    pub scan: Statement,
    pub commit: Statement,
    _task: AbortOnDropHandle<()>,
}

impl Settings {
    pub(super) fn quoted_schema(&self) -> String {
        format!("\"{}\"", self.schema.replace('"', "\"\""))
    }

    /// The URI may hold a password, so no error repeats it.
    pub(super) fn read(&self) -> Result<(Config, MakeRustlsConnect)> {
        let invalid = |name: &str, reason: &dyn std::fmt::Display| {
            Error::Invalid(format!("{}: {reason}", self.folder.join(name).display()))
        };
        let uri = fs::read_to_string(self.folder.join("uri")).map_err(|error| invalid("uri", &error))?;
        // Both are checked as fully as `verify-full` asks, which the library has no name for.
        let uri = uri
            .trim()
            .replace("sslmode=verify-full", "sslmode=require")
            .replace("sslmode=verify-ca", "sslmode=require");
        let mut config: Config = uri
            .parse()
            .map_err(|_| invalid("uri", &"write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE"))?;
        if config.get_ssl_mode() != SslMode::Disable {
            config.ssl_mode(SslMode::Require);
        }
        config
            .connect_timeout(CONNECT_TIMEOUT)
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            .application_name("millrace");
        let authorities = match fs::read(self.folder.join("ca.crt")) {
            Ok(pem) => CertificateDer::pem_slice_iter(&pem).flatten().collect(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                rustls_native_certs::load_native_certs().certs
            }
            Err(error) => return Err(invalid("ca.crt", &error)),
        };
        let mut roots = RootCertStore::empty();
        if roots.add_parsable_certificates(authorities).0 == 0 && config.get_ssl_mode() != SslMode::Disable {
            return Err(invalid("ca.crt", &"give the certificate of the server's authority, in PEM"));
        }
        let tls = millrace_transport::keys::client_config(roots).map_err(failed)?;
        Ok((config, MakeRustlsConnect::new(tls)))
    }

    pub(super) async fn connect(&self, may_create: bool) -> Result<Connection> {
        let (config, tls) = self.read().map_err(super::unavailable)?;
        let (client, connection) = config.connect(tls).await.map_err(failed)?;
        let _task = AbortOnDropHandle::new(tokio::spawn(async move { drop(connection.await) }));
        let schema = self.quoted_schema();
        client.batch_execute(&format!("{SESSION}; SET search_path = {schema}")).await.map_err(failed)?;
        if may_create {
            let create = format!(
                "DO $schema$ BEGIN
                    PERFORM pg_advisory_xact_lock(hashtext('millrace'));
                    IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'format') THEN
                        IF current_schema() IS NULL THEN CREATE SCHEMA {schema}; END IF;
                        {}
                    END IF;
                    IF (SELECT version FROM format) = 1 THEN
                        {}
                    END IF;
                END $schema$",
                include_str!("schema-1.sql"),
                include_str!("schema-2.sql")
            );
            client.batch_execute(&create).await.map_err(failed)?;
        }
        let row = client
            .query_one("SELECT version, current_setting('fsync') = 'on' FROM format", &[])
            .await
            .map_err(failed)?;
        match (row.try_get(0).map_err(failed)?, row.try_get(1).map_err(failed)?) {
            (FORMAT, true) => {}
            (FORMAT, false) => {
                return Err(super::unavailable(
                    "PostgreSQL runs with fsync off, and could lose what it has acknowledged: turn that on",
                ));
            }
            (1, _) => {
                return Err(super::unavailable("the schema has gone back to format 1: restart this daemon"));
            }
            (other, _) => {
                return Err(super::unavailable(format!(
                    "the schema {schema} has format {other}, and this build reads {FORMAT}: upgrade Millrace"
                )));
            }
        }
        super::failover::check(&client, self.accepts_asynchronous_failover).await?;
        let (get, get_many, scan, commit) = tokio::try_join!(
            client.prepare("SELECT value FROM entries WHERE key = $1"),
            client.prepare("SELECT key, value FROM entries WHERE key = ANY($1)"),
            client
                .prepare("SELECT key, value FROM entries WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3"),
            client.prepare("SELECT millrace_commit($1, $2, $3, $4, $5)"),
        )
        .map_err(failed)?;
        Ok(Connection { client, get, get_many, scan, commit, _task })
    }
}
