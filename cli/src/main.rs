//! The `millrace` binary, which is also `kubectl millrace` and every daemon: arguments and wiring only.
//!
//! `arguments` lists the commands. Each has a file in `commands`, or in `daemons` if Kubernetes runs it, which turns its
//! flags into a call of a library and prints the result. Flags that several commands share are in `options`.
//!
//! One binary means one image and one version to match, at the cost of its size. The doc comments on flags are the text
//! of `--help`. Flags, output and exit codes are an interface, which scripts, the chart and the operator depend on.

mod arguments;
mod commands;
mod daemons;
mod options;
mod output;
mod process;
mod runtime;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::arguments::Arguments;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn run(Arguments { command, sizes }: Arguments) -> Result<()> {
    command.init_logs();
    let runtime = runtime::start(command.transport(), &sizes)?;
    let outcome = runtime.block_on(command.run());
    // Shutting down would drop the kernel's waiting requests, which answers them with errors. Left
    // unanswered, they go to this process's successor.
    std::mem::forget(runtime);
    outcome
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    millrace_transport::keys::install_crypto();
    process::raise_limits();
    match run(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("millrace: {error:#}");
            ExitCode::FAILURE
        }
    }
}
