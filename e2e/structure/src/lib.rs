//! Tests that read the workspace's own source, and hold it to the rules in `CONTRIBUTING.md`: which crates may link
//! which, no cycles between modules, and a few points of style that clippy has no lint for.
//!
//! They work on syntax alone, so they are quick and need no build. The cost is that they do not see inside a macro's
//! arguments, and do not know which module a method comes from.
#![cfg(test)]

mod boundaries;
mod cycles;
mod source;
mod style;
