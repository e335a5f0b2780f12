//! The commands that users run, one to a file.

pub mod export;
pub mod salvage;
