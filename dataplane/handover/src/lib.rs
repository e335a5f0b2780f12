//! What the CSI plugin and the client daemon share: their sockets, mounting, and the mount table.

pub mod bind;
pub mod connection;
pub mod invalidate;
pub mod mount_table;
pub mod pod_mounts;
pub mod socket;
