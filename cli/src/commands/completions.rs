//! `millrace completions`: prints a shell's completion script.

use anyhow::Result;
use clap_complete::Shell;

use crate::output::print;

pub fn run(shell: Shell, mut program: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut program, "millrace", &mut script);
    print(&String::from_utf8(script)?)
}
