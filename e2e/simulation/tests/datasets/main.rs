//! Imports into a real pool, staging from it, and exports.
#![cfg(test)]

mod archives;
mod cache;
mod changes;
mod dataset;
mod exports;
mod locks;
mod origin;
mod revisions;
mod sources;
mod trees;
