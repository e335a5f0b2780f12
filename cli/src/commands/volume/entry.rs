//! The flags that name an entry of the trash.

use clap::Args;
use millrace_admin::trash::Selector;

use crate::options::location::Location;

#[derive(Args)]
pub struct Entry {
    /// As `millrace volumes` lists it, or the claim or Dataset that had it as NAMESPACE/NAME
    name: String,
    /// Its ID in that list, if the trash has several of this name
    #[arg(long, value_name = "ID")]
    id: Option<u64>,
    #[command(flatten)]
    pub location: Location,
}

impl Entry {
    pub fn selector(&self) -> Selector<'_> {
        Selector { name: &self.name, id: self.id }
    }
}
