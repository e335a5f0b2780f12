//! Real FUSE mounts of a local pool, and the commands that go with one.
#![cfg(test)]

mod acls;
mod bench;
mod cold_datasets;
mod commands;
mod datasets;
mod diagnosis;
mod drives;
mod durability;
mod exports;
mod formats;
mod healing;
mod memory;
mod native;
mod offsite;
mod posix;
mod profile;
mod python;
mod reads;
mod relaxed;
mod request_counts;
mod s3;
mod set_id;
mod small_shards;
mod snapshots;
mod tiers;
mod user_namespaces;
mod volumes;
