//! Flags that several commands share.

pub mod s3;
pub mod source;
