//! The settings that can change while a volume is mounted: its limits, its tiers, and a guest's access.

use std::sync::Arc;

use millrace_protocol::{
    metadata::{Beat, Call},
    teams::{Access, Audience, Terms},
    volume::Volume,
};
use tokio::sync::watch;

use super::{Context, FileSystem};
use crate::error::{Error, Result};

/// The terms of a mount that serves no team.
pub(super) fn at_first(volume: &Volume) -> Terms {
    Terms {
        limits: volume.spec.limits,
        tiers: volume.spec.tiers,
        is_team_limited: false,
        access: Access::Writable,
    }
}

impl FileSystem {
    /// Says whom the mount serves, and fetches their terms. It must be called before the first request.
    pub async fn serve(self: &Arc<Self>, audience: Audience) -> Result<()> {
        *self.audience.lock() = audience.clone();
        let session = self.session().await?;
        let call = Call::Heartbeat { tenure: session.tenure, released: Vec::new(), audience: Some(audience) };
        let Beat { terms, .. } = session.call(&mut Context::default(), call).await?;
        self.adopt_terms(terms);
        self.renew_share().await
    }

    pub(super) fn adopt_terms(self: &Arc<Self>, terms: Terms) {
        self.terms.send_if_modified(|known| std::mem::replace(known, terms) != terms);
        self.start_throttle();
    }

    pub fn terms(&self) -> Terms {
        *self.terms.borrow()
    }

    pub fn watch_terms(&self) -> watch::Receiver<Terms> {
        self.terms.subscribe()
    }

    /// Fails once a guest's grant has been taken back.
    pub fn check_readable(&self) -> Result<()> {
        if self.terms().access == Access::Withdrawn { Err(Error::from_errno(libc::EACCES)) } else { Ok(()) }
    }

    pub fn check_writable(&self) -> Result<()> {
        match self.terms().access {
            Access::Writable => Ok(()),
            Access::ReadOnly => Err(Error::from_errno(libc::EROFS)),
            Access::Withdrawn => Err(Error::from_errno(libc::EACCES)),
        }
    }
}
