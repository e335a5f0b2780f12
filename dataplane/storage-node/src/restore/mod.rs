//! Bringing a pool back from the backups on its drives. [`millrace_metadata::catalog::restore`] describes the protocol.
//!
//! There are two roles, which talk only through the engine. Each storage node finds the pool's drives, offers what they
//! have, and loads its backup if it is chosen: see [`take_part`]. The `millrace restore` command gathers the offers and
//! chooses: see [`direct()`]. A local pool plays both roles in one process.
//!
//! A restore changes no shard and no backup, so one that fails can be run again.

mod direct;
mod find;
mod offer;

pub(crate) use self::find::find_drives;
pub use self::{
    direct::{decide, direct, parse_pool},
    find::{Found, find_labelled},
    offer::{Inventory, take_part},
};
