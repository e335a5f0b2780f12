//! Choosing a node's addresses on a separate storage network.

use std::{io, net::IpAddr, str::FromStr};

use globset::{Glob, GlobMatcher};
use ipnet::Ipv4Net;

const MAX_RAILS: usize = 16;

/// A way to name some of a node's addresses.
#[derive(Clone, Debug)]
pub enum Selector {
    Range(Ipv4Net),
    Interface(GlobMatcher),
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let selector = if text.contains('/') || text.parse::<IpAddr>().is_ok() {
            text.parse().ok().map(Self::Range)
        } else {
            Glob::new(text).ok().map(|glob| Self::Interface(glob.compile_matcher()))
        };
        selector.ok_or_else(|| "give an IPv4 range, such as 10.1.0.0/16, or an interface, such as ib*".into())
    }
}

/// This machine's IPv4 addresses that any of the selectors names. It fails if there are selectors and no such address.
pub fn addresses(selectors: &[Selector]) -> io::Result<Vec<IpAddr>> {
    if selectors.is_empty() {
        return Ok(Vec::new());
    }
    let mut named = Vec::new();
    let mut others = Vec::new();
    for interface in if_addrs::get_if_addrs()? {
        let IpAddr::V4(ip) = interface.ip() else { continue };
        let names = |selector: &Selector| match selector {
            Selector::Range(range) => range.contains(&ip),
            Selector::Interface(glob) => glob.is_match(&interface.name),
        };
        if selectors.iter().any(names) {
            named.push(interface.ip());
        } else {
            others.push(format!("{ip} on {}", interface.name));
        }
    }
    named.sort();
    named.dedup();
    match named.len() {
        0 => Err(io::Error::other(format!(
            "the storage network names none of this node's addresses, which are {}",
            others.join(", ")
        ))),
        1..=MAX_RAILS => Ok(named),
        count => Err(io::Error::other(format!(
            "the storage network names {count} of this node's addresses: narrow it to {MAX_RAILS}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_and_interfaces_name_addresses_and_mistakes_are_explained() {
        let select = |text: &str| addresses(&[text.parse()?]).map_err(|error| error.to_string());
        for text in ["127.0.0.0/31", "l[o]"] {
            assert!(select(text).unwrap().contains(&[127, 0, 0, 1].into()));
        }
        assert!(select("no-such*").unwrap_err().contains("127.0.0.1 on lo"));
        for text in ["10.0.0.1", "10.0.0.0/33", "fd00::/8", "["] {
            assert!(select(text).unwrap_err().contains("such as 10.1.0.0/16"));
        }
    }
}
