//! What the TCP and RDMA test targets share: a server to call, and the cases that every transport must pass.

pub mod bed;
pub mod cases;
pub mod rails;

/// Declares a module `$name` that runs each of the shared cases against a new `$bed`.
macro_rules! suite {
    ($name:ident, $bed:expr $(, #[$mark:meta])?) => {
        mod $name {
            use super::*;
            suite!(@case carries_every_size, $bed $(, $mark)?);
            suite!(@case keeps_concurrent_calls_apart, $bed $(, $mark)?);
            suite!(@case survives_abandoned_calls, $bed $(, $mark)?);
            suite!(@case authenticates, $bed $(, $mark)?);
            suite!(@case fails_calls_when_the_server_goes, $bed $(, $mark)?);
        }
    };
    (@case $case:ident, $bed:expr $(, $mark:meta)?) => {
        #[tokio::test]
        $(#[$mark])?
        async fn $case() {
            crate::shared::cases::$case($bed.await).await;
        }
    };
}

pub(crate) use suite;
