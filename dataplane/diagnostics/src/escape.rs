//! Showing names that users chose, which can have any bytes, as one line of plain text.

use std::fmt::Write;

/// The name, with escapes for backslashes, for characters that do not print, and for bytes that are not UTF-8.
pub fn escape(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        // Quotes are escaped too, but need not be.
        text += &chunk.valid().escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"");
        for byte in chunk.invalid() {
            write!(text, "\\x{byte:02x}").expect("a String takes any text");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_would_not_print_is_escaped() {
        assert_eq!(escape("/it's \"データ\"/cafe\u{301}".as_bytes()), "/it's \"データ\"/cafe\u{301}");
        assert_eq!(escape(b"a\nb\x1b[2J\xff\\'"), r"a\nb\u{1b}[2J\xff\\'");
        assert_eq!(escape("a\u{202e}b\u{9b}".as_bytes()), r"a\u{202e}b\u{9b}");
    }
}
