//! The Kubernetes objects that a Dataset becomes. Nothing here does I/O.

mod claim;
mod job;
mod secret;
#[cfg(test)]
mod tests;

pub use self::{
    claim::{claim, volume},
    job::job,
    secret::{emptied_token_secret, token_secret},
};
