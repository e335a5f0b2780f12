//! Where a PostgreSQL server is, and how to know it for the right one.

use std::{error::Error as _, fmt, fs, io, path::PathBuf};

use millrace_protocol::error::{Error, Result};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_postgres::{
    Config,
    config::{self, SslMode},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::failed;

const DEFAULT_PORT: u16 = 5432;

/// One of the servers that the URI names.
pub(super) struct Host {
    /// The name that its certificate must have.
    pub name: String,
    /// The name or the address to connect to.
    pub address: String,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}

/// What the folder says.
pub(super) struct Access {
    pub config: Config,
    pub tls: MakeRustlsConnect,
    /// There is at least one.
    pub hosts: Vec<Host>,
}

const URI_FORM: &str = "write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE";

fn hosts_of(config: &Config) -> Option<Vec<Host>> {
    let ports = config.get_ports();
    let host = |(place, host): (usize, &config::Host)| {
        let config::Host::Tcp(name) = host else { return None };
        let address = config.get_hostaddrs().get(place).map_or_else(|| name.clone(), ToString::to_string);
        let port = ports.get(place).or(ports.first()).copied().unwrap_or(DEFAULT_PORT);
        Some(Host { name: name.clone(), address, port })
    };
    let hosts: Vec<Host> = config.get_hosts().iter().enumerate().map(host).collect::<Option<_>>()?;
    (!hosts.is_empty()).then_some(hosts)
}

/// A mistake after which part of a password could be taken for a host's or a database's name, and so be shown.
fn check_shape(uri: &str) -> std::result::Result<(), &'static str> {
    let Some((scheme, rest)) = uri.split_once("://") else {
        return if uri.is_empty() { Err("it is empty") } else { Ok(()) };
    };
    if rest.contains('\n') {
        Err("it has more than one line")
    } else if !matches!(scheme, "postgres" | "postgresql") {
        Err("it does not begin with postgresql://, so remove any quotes or other text before that")
    } else if rest.matches('@').count() > 1 {
        Err("it has more than one @, so write each @ of the user's name or the password as %40")
    } else {
        Ok(())
    }
}

/// What is wrong with a URI. Only the name of an option is repeated from it.
fn fault_of(uri: &str, error: &tokio_postgres::Error) -> String {
    let cause = error.source().map(ToString::to_string).unwrap_or_default();
    let is_option = |name: &&str| ['?', '&'].iter().any(|mark| uri.contains(&format!("{mark}{name}=")));
    match cause.split('`').nth(1).filter(is_option) {
        Some("sslrootcert") => "remove sslrootcert, and put the authority's certificate in ca.crt".into(),
        Some(name) => format!("remove or correct the option {name}: {cause}"),
        None => URI_FORM.into(),
    }
}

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
    pub(super) fn read(&self) -> Result<Access> {
        let invalid = |name: &str, reason: &dyn fmt::Display| {
            Error::Invalid(format!("{}: {reason}", self.folder.join(name).display()))
        };
        let uri = fs::read_to_string(self.folder.join("uri")).map_err(|error| invalid("uri", &error))?;
        // Both modes are checked as fully as `verify-full` asks, which the library has no name for.
        let uri = uri
            .trim_start_matches('\u{feff}')
            .trim()
            .replace("sslmode=verify-full", "sslmode=require")
            .replace("sslmode=verify-ca", "sslmode=require");
        check_shape(&uri).map_err(|fault| invalid("uri", &format!("{fault}; {URI_FORM}")))?;
        let mut config: Config = uri.parse().map_err(|error| invalid("uri", &fault_of(&uri, &error)))?;
        let hosts = hosts_of(&config).ok_or_else(|| invalid("uri", &URI_FORM))?;
        if config.get_ssl_mode() != SslMode::Disable {
            config.ssl_mode(SslMode::Require);
        }
        config.application_name("millrace");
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
        Ok(Access { config, tls: MakeRustlsConnect::new(tls), hosts })
    }
}
