//! How a Job in a tenant's namespace reaches its one volume.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use clap::Args;
use millrace_admin::servers::Seed;
use millrace_client::pool::{DEFAULT_IO_TIMEOUT, PoolClient};
use millrace_core::ids::VolumeId;
use millrace_transport::{
    credential::CredentialSource,
    keys::{Authority, CA_FILE, Identity},
    peers::Mode,
};

#[derive(Args)]
pub struct TokenAccess {
    /// A metadata server, or a name for all of them
    #[arg(long, value_name = "HOST:PORT")]
    seed: String,
    /// The volume that the token is for
    #[arg(long, value_name = "ID")]
    volume: u64,
    /// A folder with the files token and ca.crt
    #[arg(long, value_name = "DIR")]
    credentials: PathBuf,
}

impl TokenAccess {
    pub async fn connect(self) -> Result<(Arc<PoolClient>, VolumeId)> {
        let identity = Identity {
            credential: CredentialSource::File(self.credentials.join("token")),
            authority: Authority::File(self.credentials.join(CA_FILE)),
        };
        let pool =
            PoolClient::connect(Seed::Name(self.seed), &identity, Mode::Tcp, DEFAULT_IO_TIMEOUT).await?;
        Ok((pool, VolumeId(self.volume)))
    }
}
