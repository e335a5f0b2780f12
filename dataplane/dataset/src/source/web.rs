//! HTTP as every remote source needs it: retried, bounded, and with errors that name a field.
//!
//! A URL can hold a signature, and a reply can be anything, so neither reaches a log or a condition.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use reqwest::{
    Certificate, Client, RequestBuilder, Response, StatusCode, Url,
    header::{CONTENT_RANGE, ETAG, HeaderMap, LOCATION, RANGE, RETRY_AFTER},
};

use super::Range;

/// With waits that double from `FIRST_WAIT`: about six seconds in all.
const ATTEMPTS: u32 = 6;
const FIRST_WAIT: Duration = Duration::from_millis(200);
/// A server that asks for a pause is known to be there, and gets more patience.
const THROTTLED_ATTEMPTS: u32 = 12;
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 10;
const MAX_REFUSAL_BYTES: u64 = 16 << 10;
/// For a page of a listing.
pub const MAX_DOCUMENT_BYTES: u64 = 64 << 20;

pub struct Web {
    client: Client,
    /// Such as `spec.source.s3`.
    source: &'static str,
    /// The field of the source that names the server.
    address: &'static str,
}

pub struct Answer {
    pub status: StatusCode,
    pub url: Url,
    /// No more than was asked for.
    pub body: Bytes,
    headers: HeaderMap,
    /// Holds what the body has not taken, with `surplus` coming first.
    response: Response,
    surplus: Bytes,
}

impl Answer {
    pub fn header(&self, name: impl reqwest::header::AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Replaces the body with up to `limit` further bytes.
    pub async fn advance(&mut self, limit: u64) -> reqwest::Result<()> {
        let expected = self.response.content_length().unwrap_or(0) + self.surplus.len() as u64;
        let mut body = Vec::with_capacity(expected.min(limit) as usize);
        loop {
            body.extend_from_slice(
                &self.surplus.split_to(self.surplus.len().min(limit as usize - body.len())),
            );
            // Reading to the very end lets the connection be used again.
            if !self.surplus.is_empty() {
                break;
            }
            let Some(chunk) = self.response.chunk().await? else { break };
            self.surplus = chunk;
        }
        self.body = body.into();
        Ok(())
    }

    pub fn has_more(&self) -> bool {
        !self.surplus.is_empty()
    }

    /// The first byte that a partial answer holds, and the size of the whole.
    pub fn content_range(&self) -> Option<(Option<u64>, u64)> {
        let (range, size) = self.header(CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
        Some((range.split('-').next()?.parse().ok(), size.parse().ok()?))
    }

    /// Whether the ETag, if there is one, is this. Not every server honours If-Match.
    pub fn has_etag(&self, expected: &str) -> bool {
        self.header(ETAG).is_none_or(|etag| etag.trim_matches('"') == expected.trim_matches('"'))
    }

    /// The body of a successful answer, provided that it is exactly the range.
    pub fn into_range(self, range: &Range) -> Result<Bytes> {
        let is_whole = range.len == range.object.size;
        let fits = match self.status {
            StatusCode::PARTIAL_CONTENT => {
                self.content_range() == Some((Some(range.offset), range.object.size))
            }
            _ if is_whole => true,
            _ => bail!("the server ignores ranges for {:?}: check spec.source", range.object.name()),
        };
        ensure!(fits && self.body.len() as u64 == range.len && !self.has_more(), range.changed());
        Ok(self.body)
    }
}

pub fn ranged(request: RequestBuilder, offset: u64, len: u64) -> RequestBuilder {
    request.header(RANGE, format!("bytes={offset}-{}", offset + len - 1))
}

pub fn parse_url(field: &str, text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.with_context(|| format!("{field} must be a URL that begins with http:// or https://"))
}

impl Web {
    /// With `ca_bundle`, those PEM certificates are trusted in place of the system's.
    pub fn new(source: &'static str, address: &'static str, ca_bundle: Option<&str>) -> Result<Self> {
        let mut client = Client::builder()
            .user_agent(concat!("millrace/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(5))
            .read_timeout(Duration::from_secs(60));
        if let Some(pem) = ca_bundle {
            let certificates =
                Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|found| !found.is_empty());
            client = client.tls_certs_only(
                certificates.with_context(|| format!("{source}.caBundle must hold PEM certificates"))?,
            );
        }
        Ok(Self { client: client.build()?, source, address })
    }

    /// Asks until the answer is one that asking again would not change.
    pub async fn send(&self, limit: u64, request: impl Fn(&Client) -> RequestBuilder) -> Result<Answer> {
        let Self { source, address, .. } = self;
        let mut attempt = 0;
        loop {
            let exchange = async {
                let mut response = request(&self.client).send().await?;
                let status = response.status();
                let url = response.url().clone();
                let headers = std::mem::take(response.headers_mut());
                let mut answer =
                    Answer { status, url, headers, response, body: Bytes::new(), surplus: Bytes::new() };
                answer
                    .advance(if status.is_success() { limit } else { MAX_REFUSAL_BYTES })
                    .await
                    .map(|()| answer)
            };
            let (trouble, attempts, asked) = match exchange.await {
                Ok(answer)
                    if answer.status.is_server_error() || matches!(answer.status.as_u16(), 408 | 429) =>
                {
                    let attempts = if matches!(answer.status.as_u16(), 429 | 503) {
                        THROTTLED_ATTEMPTS
                    } else {
                        ATTEMPTS
                    };
                    (
                        anyhow!("the server keeps answering {}: check {source}.{address}", answer.status),
                        attempts,
                        pause(&answer),
                    )
                }
                Ok(answer) => return Ok(answer),
                Err(error) => {
                    let host = error.url().and_then(Url::host_str).unwrap_or("the server").to_owned();
                    let text = format!("{:#}", anyhow!(error.without_url()));
                    ensure!(
                        !text.contains("certificate"),
                        "{text}; put the authority of {host} in {source}.caBundle"
                    );
                    (anyhow!("cannot reach {host}: {text}; check {source}.{address}"), ATTEMPTS, None)
                }
            };
            if attempt + 1 >= attempts {
                return Err(trouble);
            }
            let backoff = (FIRST_WAIT * (1 << attempt)).mul_f32(0.75 + fastrand::f32() / 2.0);
            tokio::time::sleep(backoff.max(asked.unwrap_or_default()).min(LONGEST_WAIT)).await;
            attempt += 1;
        }
    }

    /// A GET that follows redirects. `dress` sees each URL, and so decides who gets a credential.
    pub async fn get(
        &self,
        mut url: Url,
        limit: u64,
        dress: impl Fn(&Url, RequestBuilder) -> RequestBuilder,
    ) -> Result<Answer> {
        for _ in 0..=MAX_REDIRECTS {
            let answer = self.send(limit, |client| dress(&url, client.get(url.clone()))).await?;
            let next = answer.header(LOCATION).filter(|_| answer.status.is_redirection());
            let Some(next) = next.and_then(|next| url.join(next).ok()) else { return Ok(answer) };
            ensure!(
                url.scheme() == "http" || next.scheme() == "https",
                "the server redirects away from HTTPS: check {}.{}",
                self.source,
                self.address
            );
            url = next;
        }
        bail!("the server redirects more than {MAX_REDIRECTS} times: check {}.{}", self.source, self.address)
    }
}

/// How long the server asks to be left alone, by `Retry-After` or by the `t` of `RateLimit`.
fn pause(answer: &Answer) -> Option<Duration> {
    let reset = || answer.header("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    answer.header(RETRY_AFTER).or_else(reset)?.parse().ok().map(Duration::from_secs)
}

/// The text of the first XML element of that name.
pub fn element<'a>(xml: &'a [u8], name: &str) -> Option<&'a str> {
    Some(str::from_utf8(xml).ok()?.split_once(&format!("<{name}>"))?.1.split_once('<')?.0.trim())
}

/// What each XML element of that name holds.
pub fn elements<'a>(xml: &'a [u8], name: &str) -> Vec<&'a [u8]> {
    let text = str::from_utf8(xml).unwrap_or_default();
    let end = format!("</{name}>");
    text.split(&format!("<{name}>"))
        .skip(1)
        .filter_map(|rest| Some(rest.split_once(&end)?.0.as_bytes()))
        .collect()
}

/// XML text without the entities that S3 servers write.
pub fn unescaped(text: &str) -> String {
    let entities = [
        ("&quot;", "\""),
        ("&#34;", "\""),
        ("&apos;", "'"),
        ("&#39;", "'"),
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("&amp;", "&"),
    ];
    entities.iter().fold(text.into(), |text, (entity, plain)| text.replace(entity, plain))
}
