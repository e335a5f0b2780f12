//! The workloads of `millrace bench`: training, checkpoints and IO500, for any folder on any file system.
//!
//! They use only ordinary file calls, so that Millrace and its peers are measured alike. Every page that is read is
//! checked, so a fast wrong answer is an error. Files are dropped from this machine's page cache before they are read.
//!
//! Ranks and accelerators are threads of one process. The figures therefore show what one node gets, and are shaped like
//! MLPerf's and IO500's without being comparable to published results.

mod benchmark;
mod checkpoint;
mod data;
mod io500;
mod run;
mod training;

pub use self::{
    benchmark::{Benchmark, Outcome, Workload},
    run::Figure,
    training::MAX_ACCELERATORS,
};
