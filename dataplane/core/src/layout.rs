//! The shape of a stripe.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

pub const MAX_DATA: u8 = 16;
pub const MAX_PARITY: u8 = 4;
pub const DEFAULT_CELL_BYTES: u32 = 1 << 20;
pub const MAX_CELL_BYTES: u32 = 4 << 20;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error(
    "{0:?} is not a protection: write DATA+PARITY, such as 4+2, with 1 to {MAX_DATA} data and 0 to \
     {MAX_PARITY} parity cells"
)]
pub struct InvalidProtection(String);

/// How many data and parity cells make a stripe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "(u8, u8)", into = "(u8, u8)")]
pub struct Protection {
    data: u8,
    parity: u8,
}

impl Protection {
    pub fn new(data: u8, parity: u8) -> Result<Self, InvalidProtection> {
        if (1..=MAX_DATA).contains(&data) && parity <= MAX_PARITY {
            Ok(Self { data, parity })
        } else {
            Err(InvalidProtection(format!("{data}+{parity}")))
        }
    }

    pub fn data(self) -> u8 {
        self.data
    }

    pub fn parity(self) -> u8 {
        self.parity
    }

    pub fn width(self) -> u8 {
        self.data + self.parity
    }

    /// How many shards of a stripe a write may leave for repair: one, if a parity shard is still left.
    pub fn write_slack(self) -> u8 {
        u8::from(self.parity > 1)
    }

    /// The widest protection with this parity that fits so many failure domains, if that is a narrower one.
    pub fn narrowed_to(self, domains: usize) -> Option<Self> {
        let data = u8::try_from(domains).ok()?.checked_sub(self.parity)?;
        Self::new(data, self.parity).ok().filter(|narrow| narrow.data < self.data)
    }

    /// The bytes of large files that fit in `raw_bytes` of drives.
    pub fn usable(self, raw_bytes: u64) -> u64 {
        raw_bytes / u64::from(self.width()) * u64::from(self.data)
    }
}

impl TryFrom<(u8, u8)> for Protection {
    type Error = InvalidProtection;

    fn try_from((data, parity): (u8, u8)) -> Result<Self, Self::Error> {
        Self::new(data, parity)
    }
}

impl From<Protection> for (u8, u8) {
    fn from(protection: Protection) -> Self {
        (protection.data, protection.parity)
    }
}

impl FromStr for Protection {
    type Err = InvalidProtection;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (data, parity) = text.split_once('+')?;
            Self::new(data.trim().parse().ok()?, parity.trim().parse().ok()?).ok()
        };
        parse().ok_or_else(|| InvalidProtection(text.to_owned()))
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}+{}", self.data, self.parity)
    }
}

/// How a blob is cut into stripes and cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub protection: Protection,
    pub cell_bytes: u32,
}

impl Layout {
    pub fn new(protection: Protection) -> Self {
        Self { protection, cell_bytes: DEFAULT_CELL_BYTES }
    }

    /// The data in a full stripe, without its parity.
    pub fn stripe_bytes(self) -> u64 {
        u64::from(self.protection.data) * u64::from(self.cell_bytes)
    }

    /// What the drives store for a blob of `len` bytes, with its parity, in whole blocks.
    pub fn stored_bytes(self, len: u64) -> u64 {
        let whole =
            len / self.stripe_bytes() * u64::from(self.cell_bytes) * u64::from(self.protection.width());
        let last = (0..self.protection.width()).map(|index| self.shard_len(len % self.stripe_bytes(), index));
        whole + last.map(|bytes| u64::from(bytes.next_multiple_of(crate::checksum::BLOCK_BYTES))).sum::<u64>()
    }

    /// The length of shard `index` in a stripe that has `stripe_len` bytes. Cells fill in order, so
    /// parity is as long as the first. A shard of length zero is not stored.
    pub fn shard_len(self, stripe_len: u64, index: u8) -> u32 {
        let cell = if index < self.protection.data { u64::from(index) } else { 0 };
        let cell_bytes = u64::from(self.cell_bytes);
        stripe_len.saturating_sub(cell * cell_bytes).min(cell_bytes) as u32
    }
}

/// Whether a cell size is a power of two, from one checksummed block to [`MAX_CELL_BYTES`].
pub fn is_valid_cell_size(cell_bytes: u32) -> bool {
    cell_bytes.is_power_of_two() && (crate::checksum::BLOCK_BYTES..=MAX_CELL_BYTES).contains(&cell_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protection_parses_and_refuses() {
        assert_eq!("4+2".parse(), Protection::new(4, 2));
        for bad in ["", "4", "0+2", "4+9", "17+1", "4-2", "4+2+1", "300+1"] {
            assert_eq!(bad.parse::<Protection>(), Err(InvalidProtection(bad.into())));
        }
    }

    #[test]
    fn a_small_stripe_stores_one_data_cell_and_parity() {
        let layout = Layout::new(Protection::new(4, 2).unwrap());
        let lengths: Vec<_> = (0..6).map(|index| layout.shard_len(100, index)).collect();
        assert_eq!(lengths, [100, 0, 0, 0, 100, 100]);
    }
}
