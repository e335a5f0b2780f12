//! How far a server's word that a file has not changed can be trusted.
//!
//! No one field is enough. Some servers give every file the same ETag, and a modification time counts whole seconds, so
//! it misses a second write within the same one. A file that lacks two sound fields is read again at each refresh. If
//! its bytes turn out the same, so does the revision.

use jiff::Timestamp;

/// Whether any write after `now` would get another modification time.
pub fn is_settled(modified: Timestamp, now: Timestamp) -> bool {
    modified.subsec_nanosecond() != 0 || modified.as_second() + 1 < now.as_second()
}

pub fn is_strong(etag: &str) -> bool {
    !etag.starts_with("W/") && !etag.trim_matches('"').is_empty()
}

/// Part of a version that is never seen again, which makes the next refresh read the file.
pub fn unrepeatable() -> String {
    format!("{:016x}", fastrand::u64(..))
}
