//! What `millrace status` reports: its fields, how they are read from a pool, and their text.

mod observe;
mod report;
mod text;

pub use self::report::{Capacity, DATASET_PREFIX, DatasetStatus, Status, TrashStatus, VolumeStatus};
