//! Extended attributes, including ACLs, and two that are computed here.

use std::sync::Arc;

use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::{
    acl::AclKind,
    inode::{Attr, Name},
    metadata::{FileVersion, Mutation, Query},
};

use super::{Context, FileSystem};
use crate::error::{Error, Result};

/// How many files at or beneath a path are still in some node's local tier.
pub const BACKLOG_XATTR: &str = "user.millrace.backlog";
/// Names a file's present contents throughout its pool.
pub const VERSION_XATTR: &str = "user.millrace.version";

/// Whether a call about a folder's size or quota must wait until the volume's older files have been counted.
fn needs_census<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.errno() == libc::EINPROGRESS)
}

impl FileSystem {
    /// The file that a value of [`VERSION_XATTR`] stands for, if it is in this pool.
    pub fn parse_version(&self, value: &str) -> Option<FileVersion> {
        let mut numbers = value.strip_prefix(&self.pool_name())?.split(' ').map(|number| number.parse().ok());
        Some(FileVersion {
            volume: VolumeId(numbers.next()??),
            inode: InodeId(numbers.next()??),
            data_version: numbers.next()??,
        })
    }

    fn pool_name(&self) -> String {
        let pool = self.pool.view().map.pool;
        format!("v1 {} {} ", pool.uuid, pool.incarnation)
    }

    pub async fn get_xattr(self: &Arc<Self>, inode: InodeId, name: &[u8]) -> Result<Name> {
        if name == BACKLOG_XATTR.as_bytes() {
            let mut count = 0;
            self.walk(inode, |attr| count += u64::from(attr.ownership.exists())).await?;
            Ok(Name::from(count.to_string()))
        } else if name == VERSION_XATTR.as_bytes() {
            self.settle(inode).await;
            let version = self.attr(&mut Context::default(), inode).await?.data_version;
            let volume = self.session.read().volume.id;
            Ok(Name::from(format!("{}{} {} {version}", self.pool_name(), volume.0, inode.0)))
        } else if let Some(kind) = AclKind::of_xattr(name)
            && !self.attr(&mut Context::default(), inode).await?.acls.has(kind)
        {
            Err(Error::from_errno(libc::ENODATA))
        } else {
            let query = Query::GetXattr { inode, name: Name::from(name) };
            let mut outcome = self.query(&mut Context::default(), query.clone()).await;
            if needs_census(&outcome) {
                self.count_folders().await?;
                outcome = self.query(&mut Context::default(), query).await;
            }
            self.or_removed(inode, outcome)
        }
    }

    /// Sets an access list or, with no value, removes it.
    pub async fn set_access_acl(
        &self,
        context: &mut Context,
        inode: InodeId,
        value: Option<Name>,
        clears_set_group: bool,
    ) -> Result<()> {
        let change = Mutation::SetAccessAcl { inode, value, clears_set_group };
        self.observe(self.or_removed::<Attr>(inode, self.mutate(context, change).await)?);
        Ok(())
    }

    pub async fn list_xattrs(&self, inode: InodeId) -> Result<Vec<Name>> {
        self.or_removed(inode, self.query(&mut Context::default(), Query::ListXattrs(inode)).await)
    }

    /// Sets an attribute or, with no value, removes it.
    pub async fn set_xattr(
        &self,
        context: &mut Context,
        inode: InodeId,
        name: &[u8],
        value: Option<Name>,
        must_exist: Option<bool>,
    ) -> Result<()> {
        let change = Mutation::SetXattr { inode, name: Name::from(name), value, must_exist };
        let mut outcome = self.mutate(context, change.clone()).await;
        if needs_census(&outcome) {
            self.count_folders().await?;
            outcome = self.mutate(context, change).await;
        }
        self.or_removed(inode, outcome)
    }
}
