//! Real FUSE mounts of a local pool.

mod bench;
mod commands;
mod datasets;
mod diagnosis;
mod drives;
mod durability;
mod forks;
mod formats;
mod healing;
mod old_kernels;
mod posix;
mod sharing;
mod tiers;
