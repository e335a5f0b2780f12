//! The envelope of everything that is stored or sent: a version byte, MessagePack, and a CRC32C of both.
//!
//! Stored records give their fields by position, so a new field goes last, has a default, and is left out while
//! it `is_default`: an earlier build refuses a record with a field too many. Messages give them by name,
//! so that old and new processes can talk during an upgrade. The exception is a response with a cache grant, which goes
//! by position.
//!
//! A *stamped* record has a version byte of its own, and then a number that decoding passes over.

use serde::{Serialize, de::DeserializeOwned};

use crate::checksum::crc32c;

pub const VERSION: u8 = 1;
const STAMPED: u8 = 2;
const MAX_DEPTH: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the record is damaged: its checksum does not match")]
    Damaged,
    #[error("the record has format version {0}, and this build reads up to {STAMPED}: upgrade Millrace")]
    Version(u8),
    #[error("the record is not of the expected kind: {0}")]
    Shape(#[from] rmp_serde::decode::Error),
}

/// Encodes a record that is to be stored, with its fields by position.
pub fn stored<T: Serialize>(value: &T) -> Vec<u8> {
    seal(|bytes| rmp_serde::encode::write(bytes, value))
}

/// Whether a field may be left out, for `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Encodes a record that is to be sent, with its fields by name.
pub fn message<T: Serialize>(value: &T) -> Vec<u8> {
    seal(|bytes| rmp_serde::encode::write_named(bytes, value))
}

fn seal(write: impl FnOnce(&mut Vec<u8>) -> Result<(), rmp_serde::encode::Error>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256);
    bytes.push(VERSION);
    write(&mut bytes).expect("plain data always encodes");
    bytes.extend(crc32c(&bytes).to_le_bytes());
    bytes
}

/// A record's stamp, which is zero if it has none, and its MessagePack. The checksum is not looked at.
fn parts(bytes: &[u8]) -> Result<(u32, &[u8]), DecodeError> {
    match bytes.split_last_chunk::<4>() {
        Some(([VERSION, body @ ..], _)) => Ok((0, body)),
        Some(([STAMPED, a, b, c, d, body @ ..], _)) => Ok((u32::from_be_bytes([*a, *b, *c, *d]), body)),
        Some(([version, ..], _)) if *version > STAMPED => Err(DecodeError::Version(*version)),
        _ => Err(DecodeError::Damaged),
    }
}

fn verified(bytes: &[u8]) -> Result<(u32, &[u8]), DecodeError> {
    match bytes.split_last_chunk::<4>() {
        Some((covered, sum)) if crc32c(covered) == u32::from_le_bytes(*sum) => parts(bytes),
        _ => Err(DecodeError::Damaged),
    }
}

/// A record's stamp, or zero if it has none.
pub fn stamp_of(bytes: &[u8]) -> Result<u32, DecodeError> {
    verified(bytes).map(|(stamp, _)| stamp)
}

/// The same record with this stamp. Zero takes its stamp away.
pub fn stamped(bytes: &[u8], stamp: u32) -> Result<Vec<u8>, DecodeError> {
    let (_, body) = verified(bytes)?;
    let mut bytes = match stamp {
        0 => [&[VERSION], body].concat(),
        _ => [&[STAMPED][..], &stamp.to_be_bytes(), body].concat(),
    };
    bytes.extend(crc32c(&bytes).to_le_bytes());
    Ok(bytes)
}

/// Whether two records differ at most in their stamps and checksums.
pub fn has_same_body(a: &[u8], b: &[u8]) -> bool {
    matches!((parts(a), parts(b)), (Ok((_, a)), Ok((_, b))) if a == b)
}

/// Decodes a record of either kind.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    let (_, body) = verified(bytes)?;
    let mut decoder = rmp_serde::Deserializer::from_read_ref(body);
    decoder.set_max_depth(MAX_DEPTH);
    Ok(T::deserialize(&mut decoder)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_and_later_versions_are_told_apart() {
        let good = stored(&(7u8, "seven"));
        assert_eq!(good[..9], *b"\x01\x92\x07\xa5seven");
        assert_eq!(decode::<(u8, String)>(&good).unwrap(), (7, "seven".into()));
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 0x10;
            assert!(matches!(decode::<(u8, String)>(&bad), Err(DecodeError::Damaged)));
            assert!(matches!(decode::<(u8, String)>(&good[..at]), Err(DecodeError::Damaged)));
        }
        let later = [&[3, 7][..], &crc32c(&[3, 7]).to_le_bytes()].concat();
        assert!(matches!(decode::<u8>(&later), Err(DecodeError::Version(3))));
    }

    #[test]
    fn a_stamp_changes_nothing_else_and_is_not_put_on_a_damaged_record() {
        let mut plain = stored(&7u8);
        let marked = stamped(&plain, 9).unwrap();
        assert_eq!((decode::<u8>(&marked).unwrap(), stamp_of(&marked).unwrap()), (7, 9));
        assert!(has_same_body(&plain, &marked) && !has_same_body(&stored(&8u8), &marked));
        assert_eq!(stamped(&marked, 0).unwrap(), plain);
        plain[1] ^= 1;
        assert!(stamped(&plain, 9).is_err() && stamp_of(&plain).is_err());
    }
}
