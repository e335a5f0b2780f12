//! What depends most on the kernel's version: hand-overs, and cached names and pages. These tests run on this machine's
//! kernel, and on an old one in a VM.
#![cfg(test)]

mod cached_names;
mod cached_pages;
mod handovers;
mod native;
