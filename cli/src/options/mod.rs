//! Flags that several commands share, and what the environment says.

pub mod engine;
pub mod listing;
pub mod location;
pub mod mount;
pub mod pod;
pub mod s3;
pub mod sizes;
pub mod source;
pub mod token;
pub mod values;
