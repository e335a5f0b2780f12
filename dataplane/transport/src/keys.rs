//! A cluster's secrets, as the files of one folder or the entries of one Kubernetes Secret.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    sync::Arc,
};

use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::credential::{Claims, ClusterKey, CredentialSource};

/// The name in every server's certificate. Servers are told apart by address, not by certificate.
pub const SERVER_NAME: &str = "millrace";
pub const CLUSTER_KEY_FILE: &str = "cluster.key";
pub const CA_FILE: &str = "ca.crt";
pub const CERTIFICATE_FILE: &str = "tls.crt";
pub const PRIVATE_KEY_FILE: &str = "tls.key";

#[derive(Clone)]
pub struct Keys {
    pub cluster_key: ClusterKey,
    pub ca_pem: String,
    pub certificate_pem: String,
    pub private_key_pem: String,
}

/// What a client needs: proof of who it is, and the authority that signed the servers' certificate.
#[derive(Clone)]
pub struct Identity {
    pub credential: CredentialSource,
    pub ca_pem: String,
}

impl Keys {
    /// The certificate also serves etcd, which checks its peers' addresses against `etcd_addresses`.
    pub fn generate(etcd_addresses: &[String]) -> io::Result<Self> {
        let generate = || -> Result<Self, rcgen::Error> {
            let mut ca = CertificateParams::default();
            ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            ca.distinguished_name.push(DnType::CommonName, "Millrace cluster authority");
            let ca_key = KeyPair::generate()?;
            let ca_pem = ca.self_signed(&ca_key)?.pem();

            let mut leaf = CertificateParams::new([&[SERVER_NAME.to_owned()], etcd_addresses].concat())?;
            leaf.distinguished_name.push(DnType::CommonName, SERVER_NAME);
            leaf.extended_key_usages =
                vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
            let key = KeyPair::generate()?;
            let certificate_pem = leaf.signed_by(&key, &Issuer::new(ca, ca_key))?.pem();
            Ok(Self {
                cluster_key: ClusterKey::generate(),
                ca_pem,
                certificate_pem,
                private_key_pem: key.serialize_pem(),
            })
        };
        generate().map_err(io::Error::other)
    }

    pub fn to_files(&self) -> BTreeMap<&'static str, String> {
        BTreeMap::from([
            (CLUSTER_KEY_FILE, hex::encode(self.cluster_key.0)),
            (CA_FILE, self.ca_pem.clone()),
            (CERTIFICATE_FILE, self.certificate_pem.clone()),
            (PRIVATE_KEY_FILE, self.private_key_pem.clone()),
        ])
    }

    pub fn from_files(read: impl Fn(&str) -> io::Result<String>) -> io::Result<Self> {
        let mut key = [0; 32];
        hex::decode_to_slice(read(CLUSTER_KEY_FILE)?.trim(), &mut key)
            .map_err(|_| io::Error::other(format!("{CLUSTER_KEY_FILE} must hold 64 hexadecimal digits")))?;
        Ok(Self {
            cluster_key: ClusterKey(key),
            ca_pem: read(CA_FILE)?,
            certificate_pem: read(CERTIFICATE_FILE)?,
            private_key_pem: read(PRIVATE_KEY_FILE)?,
        })
    }

    pub fn load(folder: &Path) -> io::Result<Self> {
        Self::from_files(|name| {
            let path = folder.join(name);
            fs::read_to_string(&path)
                .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
        })
    }

    /// Writes files that only the caller's user can read.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        for (name, text) in self.to_files() {
            let mut file = fs::File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(folder.join(name))?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
        }
        Ok(())
    }

    pub fn identity(&self) -> Identity {
        Identity {
            credential: CredentialSource::Fixed(self.cluster_key.issue(Claims::Cluster)),
            ca_pem: self.ca_pem.clone(),
        }
    }

    pub(crate) fn acceptor(&self) -> io::Result<TlsAcceptor> {
        let certificate =
            CertificateDer::from_pem_slice(self.certificate_pem.as_bytes()).map_err(io::Error::other)?;
        let key = PrivateKeyDer::from_pem_slice(self.private_key_pem.as_bytes()).map_err(io::Error::other)?;
        let config = rustls::ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key);
        Ok(Arc::new(config.map_err(io::Error::other)?).into())
    }
}

pub(crate) fn connector(ca_pem: &str) -> io::Result<TlsConnector> {
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_slice(ca_pem.as_bytes()).map_err(io::Error::other)?)
        .map_err(io::Error::other)?;
    let builder =
        rustls::ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(Arc::new(builder.map_err(io::Error::other)?.with_root_certificates(roots).with_no_client_auth())
        .into())
}

/// Makes libraries that take the process's default, such as HTTP clients, use the same cryptography.
pub fn install_crypto() {
    let _ = Arc::unwrap_or_clone(provider()).install_default();
}

#[allow(
    deprecated,
    reason = "the replacement adds post-quantum key exchange, and a second C library to build"
)]
pub(crate) fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
