//! Recognising a sign-in, confirmation or error page that a server sends with status 200 in place of a file.
//!
//! The declared type alone proves nothing, since many servers declare every download as HTML or as plain text.

const PAGE_EXTENSIONS: &[&str] = &["asp", "aspx", "htm", "html", "jsp", "php", "shtml", "xhtml"];
/// Formats whose first bytes are never all text.
const BINARY_EXTENSIONS: &[&str] = &[
    "7z",
    "arrow",
    "bz2",
    "ckpt",
    "gguf",
    "gz",
    "h5",
    "hdf5",
    "jpeg",
    "jpg",
    "lz4",
    "mp4",
    "npy",
    "npz",
    "onnx",
    "parquet",
    "png",
    "rar",
    "safetensors",
    "tar",
    "tbz2",
    "tfrecord",
    "tgz",
    "txz",
    "xz",
    "zip",
    "zst",
];
/// PyTorch's, which also name Portuguese text and Python's path files.
const MOSTLY_BINARY_EXTENSIONS: &[&str] = &["pt", "pth"];
const PAGE_OPENINGS: &[&str] = &["<!doctype html", "<html", "<head>", "<body"];

/// What a download is instead of the file `path`, judged by its first bytes. `None` if it may be that file.
pub fn recognise(path: &str, content_type: Option<&str>, head: &[u8]) -> Option<&'static str> {
    let extension = path.rsplit_once('.').map(|(_, extension)| extension.to_lowercase()).unwrap_or_default();
    let is_text = head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    if !is_text || PAGE_EXTENSIONS.contains(&&*extension) {
        return None;
    }
    let text = String::from_utf8_lossy(head).to_lowercase();
    let text = text.trim_start_matches('\u{feff}').trim_start();
    let content_type = content_type.unwrap_or_default().to_lowercase();
    let opens_as_page = PAGE_OPENINGS.iter().any(|opening| text.starts_with(opening));
    let has_page_tags = text.starts_with('<') && PAGE_OPENINGS.iter().any(|opening| text.contains(opening));
    if opens_as_page || (has_page_tags && content_type.contains("html")) {
        return Some("an HTML page");
    }
    let is_message = BINARY_EXTENSIONS.contains(&&*extension)
        || MOSTLY_BINARY_EXTENSIONS.contains(&&*extension) && text.starts_with(['<', '{']);
    is_message.then_some(if head.is_empty() { "nothing" } else { "a text message" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_told_from_files_by_their_bytes_and_names() {
        let html = Some("text/html; charset=utf-8");
        let pages: [(_, _, &[u8]); 9] = [
            ("data.tar", None, b""),
            ("data.tar", Some("application/octet-stream"), b"Quota exceeded"),
            ("model.pt", None, b"{\"error\": \"expired\"}"),
            ("data.tar", html, b"<!DOCTYPE html><p>Are you sure?</p>"),
            ("train.csv", None, b"\xef\xbb\xbf\r\n<HTML lang=en>"),
            ("download", html, b"<!-- sign in -->\n<html>"),
            ("data.TAR.GZ", Some("text/plain"), b"Quota exceeded"),
            ("data.zip", None, b"{\"error\": \"expired\"}"),
            ("model.safetensors", None, b"<?xml version='1.0'?><Error/>"),
        ];
        for (path, content_type, head) in pages {
            assert!(recognise(path, content_type, head).is_some(), "{path}");
        }
        let files: [(_, _, &[u8]); 7] = [
            ("index.html", html, b"<!DOCTYPE html>"),
            ("data.tar", html, b"<html>.txt\0\0\0"),
            ("train.csv", html, b"a,b\n<html>,2"),
            ("README.md", Some("text/plain"), b"<!-- badges -->\n<body>"),
            ("config.json", Some("application/json"), b"{\"error\": 0.1}"),
            ("empty.csv", html, b""),
            ("train.pt", Some("text/plain"), b"Bom dia."),
        ];
        for (path, content_type, head) in files {
            assert_eq!(recognise(path, content_type, head), None, "{path}");
        }
    }
}
