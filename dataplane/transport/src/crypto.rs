//! The one provider of cryptography, for TLS and for secrets.

use std::sync::Arc;

#[allow(
    deprecated,
    reason = "the replacement adds post-quantum key exchange, and a second C library to build"
)]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Unpredictable bytes, for a key or a nonce.
pub fn random_bytes() -> [u8; 32] {
    let mut bytes = [0; 32];
    provider().secure_random.fill(&mut bytes).expect("the kernel has getrandom");
    bytes
}
