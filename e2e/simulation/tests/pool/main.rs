//! Scenarios on a pool of real storage nodes and clients in one process, and damaged input for its decoders.
#![cfg(test)]

mod archive_index;
mod bundles;
mod cache_grants;
mod copies;
mod decoders;
mod engine_costs;
mod failures;
mod folders;
mod healing;
mod limits;
mod mappings;
mod namespace;
mod relaxed;
mod restoring;
mod scale;
mod silent_servers;
mod space;
mod splits;
mod streams;
mod teams;
mod tiers;
mod trash;
