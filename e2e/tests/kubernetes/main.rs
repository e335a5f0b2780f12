//! Tests of the cluster that harm its daemons or nodes, or look at all of it. They run one at a time, sorted
//! by name. What one leaves behind, such as an archive in the spec or a new pool, is there for all that
//! follow, so a new name is also a choice of order.
#![cfg(test)]

mod api;
mod datasets;
mod healing;
mod install;
mod lifecycle;
mod monitoring;
mod mounts;
mod plugin;
mod removal;
mod teams;
mod tiers;
