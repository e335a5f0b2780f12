//! How a busy volume is split into *parts*, each with an owner of its own.
//!
//! Every inode has a *home* part, which follows from its number. A folder's entries are at the folder's home, unless
//! the folder is *wide*: then each part has a range of their cookies. No key moves when a volume is split or merged.
//!
//! An inode that is made in a split volume has a *slot* in its number, which keeps it with the entry that names it:
//!
//! ```text
//! bit   61       60      59 … 54   53 … 48       47 … 0
//!       placed   slotted slot      making part   that part's counter
//! ```

use std::ops::Range;

use millrace_core::ids::InodeId;
use serde::{Deserialize, Serialize};

use crate::inode::cookie;

pub const MAX_PARTS: u8 = 64;
pub const MAX_WIDE_FOLDERS: usize = 16;

/// Inodes with consecutive numbers share a home in runs of this many, since they are often in one folder.
const RUN: u64 = 1024;
const SLOTTED: u64 = 1 << 60;
const PLACED: u64 = 1 << 61;
const SLOT_SHIFT: u32 = 54;
const MAKER_SHIFT: u32 = 48;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Division {
    /// Rises with each change. A call that was routed by another is refused.
    pub generation: u32,
    pub parts: u8,
    /// Oldest first. It is empty if there is one part.
    pub wide: Vec<InodeId>,
    /// Whether an administrator chose the number of parts, which then stays as it is.
    pub is_chosen: bool,
}

impl Default for Division {
    fn default() -> Self {
        Self { generation: 0, parts: 1, wide: Vec::new(), is_chosen: false }
    }
}

/// Asks for a volume to be divided anew.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Redivision {
    pub parts: u8,
    /// Folders to make wide, besides those that are.
    pub widen: Vec<InodeId>,
    /// From an owner, the generation that it has found wanting. An administrator gives none.
    pub replaces: Option<u32>,
}

/// Whether another part than its home may have made an inode, as is so of new folders.
pub fn is_placed(inode: InodeId) -> bool {
    inode.0 & PLACED != 0
}

impl Division {
    pub fn is_split(&self) -> bool {
        self.parts > 1
    }

    pub fn is_wide(&self, folder: InodeId) -> bool {
        self.wide.contains(&folder)
    }

    pub fn home(&self, inode: InodeId) -> u8 {
        let place = if inode.0 & SLOTTED == 0 { inode.0 / RUN } else { inode.0 >> SLOT_SHIFT & 63 };
        (place % u64::from(self.parts)) as u8
    }

    /// The number of an inode that a part makes. A file stays with that part, and a folder goes to any, so that a
    /// growing tree spreads.
    pub fn number(&self, maker: u8, counter: u64, is_folder: bool) -> InodeId {
        if !self.is_split() {
            return InodeId(counter);
        }
        let parts = u64::from(self.parts);
        let maker = u64::from(maker);
        let (placed, slot) = if is_folder {
            (PLACED, counter.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58)
        } else {
            // The part's slots take turns, so that a division into more parts spreads these files too.
            (0, maker + parts * (counter / RUN % (u64::from(MAX_PARTS) - maker).div_ceil(parts)))
        };
        InodeId(placed | SLOTTED | slot << SLOT_SHIFT | maker << MAKER_SHIFT | counter)
    }

    /// The part that has a cookie of a wide folder.
    pub fn part_of_cookie(&self, cookie: u64) -> u8 {
        ((u128::from(cookie) * u128::from(self.parts)) >> 63).min(u128::from(self.parts) - 1) as u8
    }

    /// The cookies of a wide folder that a part has.
    pub fn cookies(&self, part: u8) -> Range<u64> {
        let first = |part: u8| (u128::from(part) << 63).div_ceil(self.parts.into()) as u64;
        first(part)..first(part + 1)
    }

    pub fn part_of_name(&self, folder: InodeId, name: &[u8]) -> u8 {
        if self.is_wide(folder) { self.part_of_cookie(cookie(name)) } else { self.home(folder) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_share_out_all_cookies_and_keep_the_files_that_they_number() {
        let mut random = fastrand::Rng::with_seed(1);
        for parts in 1..=MAX_PARTS {
            let division = Division { parts, ..Division::default() };
            assert_eq!((division.cookies(0).start, division.cookies(parts - 1).end), (0, 1 << 63));
            for part in 0..parts {
                let Range { start, end } = division.cookies(part);
                assert_eq!([start, end - 1].map(|cookie| division.part_of_cookie(cookie)), [part; 2]);
                let counter = random.u64(..1 << MAKER_SHIFT);
                let file = division.number(part, counter, false);
                assert!(division.home(file) == part && !is_placed(file) && file.0 < 1 << 62);
                assert!(part == 0 || file != division.number(0, counter, false));
            }
        }
    }
}
