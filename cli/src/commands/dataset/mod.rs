//! `millrace dataset`: the commands that act on one Dataset.

mod adopt;
mod remove;
mod stage;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// Import and stage each Dataset in a manifest, and print its staged path
    ///
    /// Credentials come from the usual variables: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and
    /// AWS_SESSION_TOKEN; AWS_ROLE_ARN and AWS_WEB_IDENTITY_TOKEN_FILE; HF_TOKEN.
    Stage(stage::Stage),
    /// Move a Dataset to the trash, with all its revisions, and remove its staged paths
    Remove(remove::Remove),
    /// In Kubernetes: give a Dataset the revisions of one whose object has gone
    Adopt(adopt::Adopt),
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Stage(stage) => stage.run().await,
            Self::Remove(remove) => remove.run().await,
            Self::Adopt(adopt) => adopt.run().await,
        }
    }
}
