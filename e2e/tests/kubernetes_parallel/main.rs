//! Tests of the cluster that can run at the same time: they harm no daemon or node, and look only at what
//! they made.
#![cfg(test)]

mod api;
mod datasets;
mod monitoring;
mod mounts;
mod teams;
mod volumes;
