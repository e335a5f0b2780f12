//! The commands that users run, one to a file.

pub mod backup;
pub mod bench;
pub mod completions;
pub mod crds;
pub mod dataset;
pub mod datasets;
pub mod doctor;
pub mod drain;
pub mod drives;
pub mod export;
pub mod folder;
pub mod fsck;
pub mod local;
pub mod mount;
pub mod offsite;
pub mod profile;
pub mod restore;
pub mod salvage;
pub mod snapshot;
pub mod status;
pub mod stripe;
pub mod top;
pub mod usage;
pub mod volume;
pub mod volumes;
pub mod wait;
