//! A session with a volume of relaxed durability, whose changes return before they are durable.
//!
//! At its first change the mount asks the owner for the volume's *delegation*, which it gets if no other client is at
//! work there. It then decides each change from an overlay, appends the change to a log, and returns. A task sends the
//! log in batches, and gives the delegation back when it is recalled or idle. The metadata crate's
//! `namespace::delegation` has the owner's side.
//!
//! | File | Job |
//! |---|---|
//! | `routing` | The way in: which changes are logged, and which queries the overlay answers. |
//! | `state` | The phases of a delegation, and what the log may still spend of the quota. |
//! | `overlay`, `rules` | What the mount knows of the volume, and deciding a change from that. |
//! | `log` | The changes that are not durable yet, in memory and in the journal. |
//! | `holding` | The task that takes the delegation, sends the log and gives the delegation back. |
//!
//! # Invariants
//!
//! - A change is logged only if the owner is sure to accept it. Every other change waits for the log before it, and is
//!   then made durably. So the pool always has a prefix of the mount's changes, and no error comes late.
//! - While such a change is on its way, its inode is *busy*, and no logged change touches that inode. If its outcome is
//!   in doubt, the delegation ends, and the overlay goes with it.
//! - The overlay answers only within the *term* in which the session cannot have expired. What it has let the kernel
//!   cache has run out before the delegation is given back.
//! - Bytes are logged only for small files that were made under the delegation, so no other kernel has pages to drop.
//! - A log that cannot be applied ends the session. The mount's next session is read-only, as a local file system is
//!   after its journal has failed, since programs cannot know which of their changes were undone.
//!
//! # Trade-offs
//!
//! The log keeps a file's bytes only to send them, so opening a file that has logged changes waits for the log. The
//! overlay is never trimmed: when it is full, the delegation ends, and a moment of durable changes follows.

mod holding;
mod log;
mod overlay;
mod routing;
mod rules;
mod state;

pub use self::{routing::Extension, state::Relaxed};
