//! What every engine must do, and what etcd and PostgreSQL must do besides. Their cases start a real server, with TLS,
//! on loopback.
#![cfg(test)]

mod bed;
mod contract;
mod etcd;
mod failover;
mod moving;
mod postgres;
