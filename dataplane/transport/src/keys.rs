//! A cluster's secrets, as the files of one folder or the entries of one Kubernetes Secret.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{
    credential::{ClusterKey, CredentialSource, Permissions},
    crypto::provider,
};

/// The name in every server's certificate. Servers are told apart by address, not by certificate.
pub const SERVER_NAME: &str = "millrace";
pub const CLUSTER_KEY_FILE: &str = "cluster.key";
pub const CA_FILE: &str = "ca.crt";
pub const CERTIFICATE_FILE: &str = "tls.crt";
pub const PRIVATE_KEY_FILE: &str = "tls.key";

const AUTHORITY_KEY_FILE: &str = "ca.key";

/// A cluster's key, its certificate authority, and its servers' certificate.
///
/// During a rotation there are two cluster keys and two authorities. The first of each is in use, and the second is
/// only trusted.
#[derive(Clone)]
pub struct Keys {
    pub cluster_key: ClusterKey,
    pub ca_pem: String,
    pub authority_key_pem: String,
    pub certificate_pem: String,
    pub private_key_pem: String,
}

fn authority() -> CertificateParams {
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.distinguished_name.push(DnType::CommonName, "Millrace cluster authority");
    ca
}

fn read(path: &Path) -> io::Result<String> {
    fs::read_to_string(path)
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

fn pem_blocks(text: &str) -> Vec<String> {
    text.split("-----BEGIN").skip(1).map(|rest| format!("-----BEGIN{rest}")).collect()
}

/// What a client needs: proof of who it is, and the authority that signed the servers' certificate.
#[derive(Clone)]
pub struct Identity {
    pub credential: CredentialSource,
    pub authority: Authority,
}

/// Where a client gets the authorities' certificates, as PEM.
#[derive(Clone)]
pub enum Authority {
    Fixed(String),
    /// A file that is read for each new connection, so that the client follows a rotation.
    File(PathBuf),
}

impl Keys {
    /// Makes new keys. The certificate also serves etcd, which checks its peers' addresses against `etcd_addresses`.
    pub fn generate(etcd_addresses: &[String]) -> io::Result<Self> {
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let ca_pem = authority().self_signed(&key).map_err(io::Error::other)?.pem();
        let uncertified = Self {
            cluster_key: ClusterKey::generate(),
            ca_pem,
            authority_key_pem: key.serialize_pem(),
            certificate_pem: String::new(),
            private_key_pem: String::new(),
        };
        uncertified.certified(etcd_addresses)
    }

    /// These keys, with a new certificate from the authority that is in use.
    pub fn certified(self, etcd_addresses: &[String]) -> io::Result<Self> {
        let certify = || -> Result<(String, String), rcgen::Error> {
            let mut leaf = CertificateParams::new([&[SERVER_NAME.to_owned()], etcd_addresses].concat())?;
            leaf.distinguished_name.push(DnType::CommonName, SERVER_NAME);
            leaf.extended_key_usages =
                vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
            let key = KeyPair::generate()?;
            let issuer = Issuer::new(authority(), KeyPair::from_pem(&self.authority_key_pem)?);
            Ok((leaf.signed_by(&key, &issuer)?.pem(), key.serialize_pem()))
        };
        let (certificate_pem, private_key_pem) = certify().map_err(io::Error::other)?;
        Ok(Self { certificate_pem, private_key_pem, ..self })
    }

    /// The first step of a rotation: new keys are trusted. Each step must reach every process before the next.
    pub fn with_successor(mut self) -> io::Result<Self> {
        let next = Self::generate(&[])?;
        self.cluster_key.0.extend(next.cluster_key.0);
        self.ca_pem += &next.ca_pem;
        self.authority_key_pem += &next.authority_key_pem;
        Ok(self)
    }

    /// The second step of a rotation: the new keys are used.
    pub fn switched(mut self, etcd_addresses: &[String]) -> io::Result<Self> {
        self.cluster_key.0.reverse();
        for text in [&mut self.ca_pem, &mut self.authority_key_pem] {
            *text = pem_blocks(text).into_iter().rev().collect();
        }
        self.certified(etcd_addresses)
    }

    /// The last step of a rotation: the old keys are refused.
    pub fn without_predecessor(mut self) -> Self {
        self.cluster_key.0.truncate(1);
        for text in [&mut self.ca_pem, &mut self.authority_key_pem] {
            *text = pem_blocks(text).into_iter().take(1).collect();
        }
        self
    }

    pub fn to_files(&self) -> BTreeMap<&'static str, String> {
        BTreeMap::from([
            (CLUSTER_KEY_FILE, self.cluster_key.0.iter().map(|key| hex::encode(key) + "\n").collect()),
            (CA_FILE, self.ca_pem.clone()),
            (AUTHORITY_KEY_FILE, self.authority_key_pem.clone()),
            (CERTIFICATE_FILE, self.certificate_pem.clone()),
            (PRIVATE_KEY_FILE, self.private_key_pem.clone()),
        ])
    }

    pub fn from_files(read: impl Fn(&str) -> io::Result<String>) -> io::Result<Self> {
        let keys: Option<Vec<[u8; 32]>> = read(CLUSTER_KEY_FILE)?
            .split_whitespace()
            .map(|line| hex::FromHex::from_hex(line).ok())
            .collect();
        let malformed =
            || io::Error::other(format!("{CLUSTER_KEY_FILE} must hold lines of 64 hexadecimal digits"));
        Ok(Self {
            cluster_key: ClusterKey(keys.filter(|keys| !keys.is_empty()).ok_or_else(malformed)?),
            ca_pem: read(CA_FILE)?,
            authority_key_pem: read(AUTHORITY_KEY_FILE)?,
            certificate_pem: read(CERTIFICATE_FILE)?,
            private_key_pem: read(PRIVATE_KEY_FILE)?,
        })
    }

    pub fn load(folder: &Path) -> io::Result<Self> {
        Self::from_files(|name| read(&folder.join(name)))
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
            credential: CredentialSource::Fixed(self.cluster_key.issue(Permissions::Cluster)),
            authority: Authority::Fixed(self.ca_pem.clone()),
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

pub(crate) fn connector(authority: &Authority) -> io::Result<TlsConnector> {
    let ca_pem = match authority {
        Authority::Fixed(text) => text,
        Authority::File(path) => &read(path)?,
    };
    let mut roots = rustls::RootCertStore::empty();
    for authority in CertificateDer::pem_slice_iter(ca_pem.as_bytes()) {
        roots.add(authority.map_err(io::Error::other)?).map_err(io::Error::other)?;
    }
    if roots.is_empty() {
        return Err(io::Error::other(format!("{CA_FILE} holds no certificate")));
    }
    Ok(Arc::new(client_config(roots)?).into())
}

pub fn client_config(roots: rustls::RootCertStore) -> io::Result<rustls::ClientConfig> {
    let builder =
        rustls::ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(builder.map_err(io::Error::other)?.with_root_certificates(roots).with_no_client_auth())
}

/// Makes libraries that take the process's default, such as HTTP clients, use the same cryptography.
pub fn install_crypto() {
    let _ = Arc::unwrap_or_clone(provider()).install_default();
}
