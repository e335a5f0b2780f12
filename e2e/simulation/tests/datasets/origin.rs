//! A web server for the faults that real sources cannot be made to have.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use axum::{
    body::{Body, Bytes},
    extract::DefaultBodyLimit,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio_util::task::AbortOnDropHandle;

use crate::trees::Files;

#[derive(Clone)]
pub struct Asked {
    pub method: Method,
    pub path: String,
    /// With the fields of a posted form.
    pub query: BTreeMap<String, String>,
    pub headers: HeaderMap,
}

pub struct Origin {
    pub url: String,
    pub log: Arc<Mutex<Vec<Asked>>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8().unwrap().into()
}

pub fn reply(status: u16, headers: &[(&'static str, &str)], body: impl Into<Body>) -> Response {
    let mut response = (StatusCode::from_u16(status).unwrap(), body.into()).into_response();
    for (name, value) in headers {
        response.headers_mut().insert(*name, value.parse().unwrap());
    }
    response
}

/// As a multipart upload's: not a checksum of any known kind.
fn etag(bytes: &[u8]) -> String {
    format!(
        "\"{:016x}{:016x}-2\"",
        millrace_protocol::inode::cookie(&bytes[..bytes.len().min(4096)]),
        bytes.len()
    )
}

impl Origin {
    pub async fn new(answer: impl FnMut(&Asked) -> Response + Send + 'static) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let log = Arc::<Mutex<Vec<_>>>::default();
        let answer = Arc::new(Mutex::new(answer));
        let seen = log.clone();
        let handle = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| async move {
            let form = if method == Method::POST { str::from_utf8(&body).unwrap() } else { "" };
            let fields = uri.query().unwrap_or(form).split('&');
            let pairs = fields.map(|field| field.split_once('=').unwrap_or((field, "")));
            let query = pairs.map(|(name, value)| (name.into(), decode(&value.replace('+', " ")))).collect();
            let asked = Asked { method, path: decode(uri.path()), query, headers };
            seen.lock().push(asked.clone());
            answer.lock()(&asked)
        };
        let server =
            axum::serve(listener, axum::Router::new().fallback(handle).layer(DefaultBodyLimit::disable()))
                .into_future();
        Self { url, log, _server: AbortOnDropHandle::new(tokio::spawn(server)) }
    }

    /// The bytes of the ranges that have been asked for since the last call.
    pub fn take_bytes(&self) -> usize {
        self.log.lock().drain(..).filter_map(|asked| asked.range()).map(|range| range.len()).sum()
    }
}

impl Asked {
    pub fn range(&self) -> Option<Range<usize>> {
        let (first, last) =
            self.headers.get("range")?.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')?;
        Some(first.parse().ok()?..last.parse::<usize>().ok()? + 1)
    }

    /// The access key that signed it, in its query or in a header.
    pub fn key_id(&self) -> Option<&str> {
        let in_header = || self.headers.get("authorization")?.to_str().ok()?.split("Credential=").nth(1);
        self.query.get("X-Amz-Credential").map(String::as_str).or_else(in_header)?.split('/').next()
    }

    /// It ignores If-Match, as some servers do.
    pub fn file(&self, bytes: &[u8]) -> Response {
        let etag = etag(bytes);
        match self.range().map(|range| range.start..range.end.min(bytes.len())) {
            None => reply(200, &[("etag", &etag)], bytes.to_vec()),
            Some(range) if range.is_empty() => {
                reply(416, &[("content-range", &format!("bytes */{}", bytes.len()))], "")
            }
            Some(range) => {
                let extent = format!("bytes {}-{}/{}", range.start, range.end - 1, bytes.len());
                reply(
                    206,
                    &[("etag", &etag), ("content-range", &extent)],
                    Bytes::copy_from_slice(&bytes[range]),
                )
            }
        }
    }

    /// As the bucket `b` would answer, with any key allowed, and pages of this size.
    pub fn bucket(&self, objects: &Files, page: usize) -> Response {
        let Some(prefix) = self.query.get("prefix") else {
            return objects
                .get(&self.path["/b/".len()..])
                .map_or_else(|| reply(404, &[], "<Code>NoSuchKey</Code>"), |bytes| self.file(bytes));
        };
        assert_eq!(self.query["encoding-type"], "url");
        let start: usize =
            self.query.get("continuation-token").map_or(0, |token| token["+/=".len()..].parse().unwrap());
        let entry = |(key, bytes): (&String, &Vec<u8>)| {
            let key = utf8_percent_encode(key, NON_ALPHANUMERIC).to_string().replace("%20", "+");
            let etag = etag(bytes);
            format!(
                "<Contents><Key>{key}</Key><Size>{}</Size><ETag>{etag}</ETag><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>",
                bytes.len()
            )
        };
        let matching = || objects.iter().filter(|(key, _)| key.starts_with(prefix)).skip(start);
        let next = matching()
            .nth(page)
            .map(|_| format!("<NextContinuationToken>+/={}</NextContinuationToken>", start + page));
        let contents: String = matching().take(page).map(entry).collect();
        reply(
            200,
            &[],
            format!(
                "<ListBucketResult><EncodingType>url</EncodingType>{contents}{}</ListBucketResult>",
                next.unwrap_or_default()
            ),
        )
    }
}

pub fn s3_settings(origin: &Origin) -> millrace_objectstore::s3::Settings {
    let url = "s3://b/m".into();
    let endpoint = Some(origin.url.clone());
    let secrets = millrace_objectstore::Secrets::None;
    millrace_objectstore::s3::Settings {
        url,
        endpoint,
        region: None,
        path_style: None,
        ca_bundle: None,
        secrets,
        identity: None,
    }
}

pub fn under_prefix(files: &Files) -> Files {
    files.iter().map(|(path, bytes)| (format!("m/{path}"), bytes.clone())).collect()
}
