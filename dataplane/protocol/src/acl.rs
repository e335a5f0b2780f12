//! POSIX access control lists, as the kernel passes them in extended attributes.
//!
//! An inode's mode stands for three entries of its access list: the owner's, the mask, and the others'. A list is always
//! read through the mode, so `chmod` never has to rewrite one.

use serde::{Deserialize, Serialize};

pub const ACCESS_XATTR: &[u8] = b"system.posix_acl_access";
pub const DEFAULT_XATTR: &[u8] = b"system.posix_acl_default";
/// FUSE passes a list in one page. With one more entry, a node whose pages are 4 KiB could neither set nor read it.
pub const MAX_ENTRIES: usize = 511;

const VERSION: u32 = 2;
const NO_ID: u32 = u32::MAX;
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

/// Which of an inode's two lists is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AclKind {
    Access,
    /// What a directory passes on to the inodes that are made in it.
    Default,
}

impl AclKind {
    pub fn of_xattr(name: &[u8]) -> Option<Self> {
        match name {
            ACCESS_XATTR => Some(Self::Access),
            DEFAULT_XATTR => Some(Self::Default),
            _ => None,
        }
    }
}

/// Which lists an inode has. The kernel asks before most checks of permissions, and a client answers from this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HasAcls {
    pub access: bool,
    pub default: bool,
}

impl HasAcls {
    pub fn has(self, kind: AclKind) -> bool {
        match kind {
            AclKind::Access => self.access,
            AclKind::Default => self.default,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    tag: u16,
    permissions: u16,
    id: u32,
}

/// A valid list, with its entries in the order of their tags.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acl(Vec<Entry>);

impl Acl {
    /// Reads the value of an extended attribute. One with no entries removes the list. The error is an errno.
    pub fn parse(value: &[u8]) -> Result<Option<Self>, i32> {
        if value.is_empty() {
            return Ok(None);
        }
        let (version, rest) = value.split_first_chunk().ok_or(libc::EINVAL)?;
        let (entries, []) = rest.as_chunks::<8>() else { return Err(libc::EINVAL) };
        if u32::from_le_bytes(*version) != VERSION {
            return Err(libc::EOPNOTSUPP);
        }
        if entries.len() > MAX_ENTRIES {
            return Err(libc::E2BIG);
        }

        let entry = |&[t0, t1, p0, p1, i0, i1, i2, i3]: &[u8; 8]| {
            let tag = u16::from_le_bytes([t0, t1]);
            let id = if matches!(tag, USER | GROUP) { u32::from_le_bytes([i0, i1, i2, i3]) } else { NO_ID };
            Entry { tag, permissions: u16::from_le_bytes([p0, p1]), id }
        };
        let list = Self(entries.iter().map(entry).collect());
        match list.0[..] {
            [] => Ok(None),
            _ if list.is_valid() => Ok(Some(list)),
            _ => Err(libc::EINVAL),
        }
    }

    fn count(&self, tag: u16) -> usize {
        self.0.iter().filter(|entry| entry.tag == tag).count()
    }

    fn is_valid(&self) -> bool {
        let named = self.count(USER) + self.count(GROUP);
        let masks = self.count(MASK);
        self.0.is_sorted_by_key(|entry| entry.tag)
            && self.0.iter().all(|entry| entry.permissions <= 0o7)
            && [OWNER, OWNING_GROUP, OTHERS].map(|tag| self.count(tag)) == [1; 3]
            && self.0.len() == 3 + named + masks
            && (masks == 1 || masks + named == 0)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut value = VERSION.to_le_bytes().to_vec();
        for entry in &self.0 {
            value.extend(entry.tag.to_le_bytes());
            value.extend(entry.permissions.to_le_bytes());
            value.extend(entry.id.to_le_bytes());
        }
        value
    }

    /// Whether the list says more than a mode can.
    pub fn is_extended(&self) -> bool {
        self.count(MASK) > 0
    }

    /// Where in a mode the permissions of an entry are, if the mode has them.
    fn shift_of(&self, tag: u16) -> Option<u32> {
        match tag {
            OWNER => Some(6),
            MASK => Some(3),
            OWNING_GROUP if !self.is_extended() => Some(3),
            OTHERS => Some(0),
            _ => None,
        }
    }

    /// The nine bits of the mode that goes with the list.
    pub fn permissions(&self) -> u32 {
        let bits = |entry: &Entry| Some(u32::from(entry.permissions) << self.shift_of(entry.tag)?);
        self.0.iter().filter_map(bits).sum()
    }

    /// The list of an inode that has this mode.
    pub fn with_mode(&self, mode: u32) -> Self {
        let adjusted = |entry: &Entry| match self.shift_of(entry.tag) {
            Some(shift) => Entry { permissions: (mode >> shift & 0o7) as u16, ..*entry },
            None => *entry,
        };
        Self(self.0.iter().map(adjusted).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(entries: &[(u16, u16, u32)]) -> Vec<u8> {
        Acl(entries.iter().map(|&(tag, permissions, id)| Entry { tag, permissions, id }).collect()).encode()
    }

    const PLAIN: [(u16, u16, u32); 3] = [(OWNER, 6, NO_ID), (OWNING_GROUP, 4, NO_ID), (OTHERS, 0, NO_ID)];

    #[test]
    fn the_mode_stands_for_the_mask_and_leaves_the_owning_group_alone() {
        let list = |owner, mask, others| {
            let group = (OWNING_GROUP, 4, NO_ID);
            value(&[
                (OWNER, owner, NO_ID),
                (USER, 7, 1000),
                group,
                (MASK, mask, NO_ID),
                (OTHERS, others, NO_ID),
            ])
        };
        let parsed = Acl::parse(&list(6, 7, 0)).unwrap().unwrap();
        assert!(parsed.is_extended() && parsed.permissions() == 0o670);
        assert_eq!(parsed.with_mode(0o100_715).encode(), list(7, 1, 5));

        let plain = Acl::parse(&value(&PLAIN)).unwrap().unwrap();
        assert!(!plain.is_extended() && plain.permissions() == 0o640);
    }

    #[test]
    fn malformed_lists_are_refused() {
        let [owner, group, others] = PLAIN;
        let mask = (MASK, 7, NO_ID);
        for entries in [
            &[owner, group][..],
            &[group, owner, others],
            &[owner, (USER, 7, 1), group, others],
            &[owner, group, mask, mask, others],
            &[owner, group, (OTHERS, 8, NO_ID)],
            &[owner, group, others, (0x40, 0, NO_ID)],
        ] {
            assert_eq!(Acl::parse(&value(entries)), Err(libc::EINVAL), "{entries:?}");
        }
        assert_eq!(Acl::parse(&value(&PLAIN)[..27]), Err(libc::EINVAL));
        assert_eq!(Acl::parse(&value(&[owner; MAX_ENTRIES + 1])), Err(libc::E2BIG));
        assert_eq!(Acl::parse(&value(&[])), Ok(None));
    }
}
