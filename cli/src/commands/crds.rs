//! `millrace crds`: prints the CustomResourceDefinitions.

use anyhow::Result;

use crate::output::print;

pub fn run() -> Result<()> {
    print(&millrace_crds::definitions_yaml())
}
