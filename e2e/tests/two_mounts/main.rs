//! What two mounts of one volume see of each other. These tests also run on an old kernel, when the long
//! tests are asked for.
#![cfg(test)]

mod mappings;
mod nodes;
mod programs;
mod sharing;
