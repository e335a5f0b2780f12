//! The administrative tasks that work on a volume's files: checking, locating and recalling them, and waiting for them
//! to leave a local tier.
//!
//! They open a volume as any client does, in a short session of their own and with no kernel mount. They therefore run
//! wherever the pool's keys are, and need no privilege. They are apart from `millrace-admin` because they link the data
//! path, which the operator and the CSI driver must not.

pub mod fsck;
pub mod recall;
pub mod stripe;
pub mod wait;

mod session;
