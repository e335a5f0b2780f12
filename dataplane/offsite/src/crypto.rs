//! Encrypting objects with AES-256-GCM, in frames that can be read one by one.
//!
//! The user's key is stretched with PBKDF2. Each object has a key of its own, which HKDF derives from that and from a
//! name that is never used for other bytes. A frame's nonce is its number, so no frame passes for another.

use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hkdf, pbkdf2,
    rand::SystemRandom,
};

pub const FRAME_BYTES: u64 = 64 << 10;
pub const SEALED_FRAME_BYTES: u64 = FRAME_BYTES + 16;
const ROUNDS: std::num::NonZeroU32 = std::num::NonZeroU32::new(600_000).expect("not zero");

pub type Salt = [u8; 16];

/// The size of so many bytes once they are sealed.
pub fn sealed_len(plain_len: u64) -> u64 {
    plain_len + plain_len.div_ceil(FRAME_BYTES) * (SEALED_FRAME_BYTES - FRAME_BYTES)
}

pub fn random<const N: usize>() -> [u8; N]
where
    [u8; N]: ring::rand::RandomlyConstructable,
{
    ring::rand::generate(&SystemRandom::new()).expect("the system has random numbers").expose()
}

/// The key of a line of backups.
#[derive(Clone)]
pub struct Master {
    pub salt: Salt,
    key: hkdf::Prk,
}

fn nonce(frame: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&frame.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

impl Master {
    /// This takes a fraction of a second, on purpose.
    pub fn derive(secret: &str, salt: Salt) -> Self {
        let mut key = [0; 32];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, &salt, secret.as_bytes(), &mut key);
        Self { salt, key: hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, &key) }
    }

    fn key_of(&self, name: &str) -> LessSafeKey {
        let info = [name.as_bytes()];
        LessSafeKey::new(UnboundKey::from(self.key.expand(&info, &AES_256_GCM).expect("the key is short")))
    }

    pub fn seal(&self, name: &str, plain: &[u8]) -> Vec<u8> {
        let key = self.key_of(name);
        let mut sealed = Vec::with_capacity(plain.len() + plain.len() / 4096 + 16);
        for (number, frame) in (0..).zip(plain.chunks(FRAME_BYTES as usize)) {
            let start = sealed.len();
            sealed.extend_from_slice(frame);
            let tag = key.seal_in_place_separate_tag(nonce(number), Aad::empty(), &mut sealed[start..]);
            sealed.extend_from_slice(tag.expect("a frame is short").as_ref());
        }
        sealed
    }

    /// Decrypts whole frames, the first of which has this number. It is `None` if any is not as it was sealed.
    pub fn open(&self, name: &str, first: u64, sealed: &[u8]) -> Option<Vec<u8>> {
        let key = self.key_of(name);
        let mut plain = Vec::with_capacity(sealed.len());
        for (number, frame) in (first..).zip(sealed.chunks(SEALED_FRAME_BYTES as usize)) {
            let start = plain.len();
            plain.extend_from_slice(frame);
            let len = key.open_in_place(nonce(number), Aad::empty(), &mut plain[start..]).ok()?.len();
            plain.truncate(start + len);
        }
        Some(plain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_open_only_in_their_place_and_with_their_key() {
        let master = Master::derive("a key of some length", [1; 16]);
        let mut random = fastrand::Rng::with_seed(1);
        let plain = Vec::from_iter((0..2 * FRAME_BYTES + 5).map(|_| random.u8(..)));
        let sealed = master.seal("a", &plain);
        let rest = &sealed[SEALED_FRAME_BYTES as usize..];
        assert_eq!(master.open("a", 1, rest).unwrap(), plain[FRAME_BYTES as usize..]);

        assert!(master.open("a", 0, rest).is_none() && master.open("b", 0, &sealed).is_none());
        assert!(Master::derive("a key of some lengtH", [1; 16]).open("a", 0, &sealed).is_none());
        for _ in 0..50 {
            let mut damaged = sealed.clone();
            damaged[random.usize(..sealed.len())] ^= 1 << random.u8(..8);
            assert!(master.open("a", 0, &damaged).is_none());
        }
    }
}
