//! Where a PostgreSQL server is, and how to know it for the right one.

use std::{fs, io, path::PathBuf, time::Duration};

use millrace_protocol::error::{Error, Result};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_postgres::{
    Config,
    config::{SslMode, TargetSessionAttrs},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::failed;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Settings {
    /// The folder with `uri`, and perhaps `ca.crt`. It is read for each connection, so a password can change.
    pub folder: PathBuf,
    /// Where the pool's tables are.
    pub schema: String,
    /// Whether to go on after a failover to an asynchronous standby, as long as no loss is seen.
    pub accepts_asynchronous_failover: bool,
}

impl Settings {
    pub(super) fn quoted_schema(&self) -> String {
        format!("\"{}\"", self.schema.replace('"', "\"\""))
    }

    /// Reads the folder. The URI may contain a password, so no error repeats it.
    pub(super) fn read(&self) -> Result<(Config, MakeRustlsConnect)> {
        let invalid = |name: &str, reason: &dyn std::fmt::Display| {
            Error::Invalid(format!("{}: {reason}", self.folder.join(name).display()))
        };
        let uri = fs::read_to_string(self.folder.join("uri")).map_err(|error| invalid("uri", &error))?;
        // Both modes are checked as fully as `verify-full` asks, which the library has no name for.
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
}
