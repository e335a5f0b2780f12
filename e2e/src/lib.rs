//! Tests that use the `millrace` binary as a user would. Each needs something that `e2e/test.sh` sets up,
//! so a plain `cargo test` reports them as ignored.
#![cfg(test)]

/// Declares tests that belong to a make target.
macro_rules! cases {
    ($needs:literal; $($(#[$meta:meta])* fn $name:ident() $body:block)*) => {
        $($(#[$meta])* #[test] #[ignore = $needs] fn $name() $body)*
    };
}

mod docs;
mod kubernetes;
mod libraries;
mod mapping;
mod mount;
mod node;
mod pool;
mod rdma;
mod reference;
mod relay;
mod server;
mod shared_memory;
mod shell;
