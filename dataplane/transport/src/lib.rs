//! Authenticated requests and replies between Millrace's processes.
//!
//! A message is a small *head* and an optional *payload*. The head is opaque here. The payload lives in a pooled
//! buffer, and moves by whatever is cheapest: the byte stream on TCP, one-sided transfers on RDMA. A server gives a
//! [`Transport`] its [`Service`], and a client calls through [`peers::Peers`].
//!
//! # Invariants
//!
//! - No request is sent or served until both ends have proved that their secrets come from the same cluster key.
//! - A message's sizes are checked before its payload gets any memory, and [`admission`] bounds a server's total.
//! - A call can be abandoned at any time. Its buffers live until the peer can no longer touch them.
//!
//! # Trade-offs
//!
//! - A call that fails with [`Error::Connection`] may have been carried out, and one to a peer with rails may be
//!   carried out twice. The layers above make their requests safe to repeat.
//! - Only TLS encrypts. Plain TCP and RDMA authenticate a connection, and then trust the network with its messages.
#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

pub mod admission;
pub mod credential;
pub mod keys;
pub mod network;
pub mod peers;
#[cfg(feature = "rdma")]
pub mod rdma;
pub mod tcp;

mod calls;
mod connection;
mod crypto;
mod error;
mod handshake;
mod message;
mod service;

pub use self::{
    connection::{Connection, Transport},
    error::Error,
    message::{MAX_PAYLOAD_BYTES, MAX_PORTABLE_HEAD_BYTES, Message, Request},
    service::{Handler, Listener, Service},
};
