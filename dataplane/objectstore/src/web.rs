//! HTTP as every remote source needs it: retried, bounded, and with errors that name a setting.

use std::{io, time::Duration};

use bytes::Bytes;
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use reqwest::{
    Certificate, Client, RequestBuilder, Response, StatusCode, Url,
    header::{AsHeaderName, CONTENT_RANGE, DATE, ETAG, HeaderMap, LOCATION, RANGE, RETRY_AFTER},
};

use crate::error::{Error, Result, with_causes};

/// With waits that double from `FIRST_WAIT`: about six seconds in all.
const ATTEMPTS: u32 = 6;
const FIRST_WAIT: Duration = Duration::from_millis(200);
/// A server that asks for a pause is known to be there, and gets more attempts.
const THROTTLED_ATTEMPTS: u32 = 12;
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 10;
const MAX_REFUSAL_BYTES: u64 = 16 << 10;
/// The most that is read of a document, such as a page of a listing.
pub const MAX_DOCUMENT_BYTES: u64 = 64 << 20;

/// An HTTP client for one source or bucket.
pub struct Web {
    client: Client,
    settings: SettingNames,
}

/// What the user calls the two settings that an error may blame.
#[derive(Clone, Copy)]
pub struct SettingNames {
    pub server: &'static str,
    pub ca_bundle: &'static str,
}

/// A response, with the first part of its body.
pub struct Answer {
    pub status: StatusCode,
    pub url: Url,
    /// The part of the body that has been read, which is no more than was asked for.
    pub body: Bytes,
    pub(crate) headers: HeaderMap,
    /// Holds what the body has not taken, with `surplus` coming first.
    response: Response,
    surplus: Bytes,
}

/// Which part of a file an answer holds.
#[derive(PartialEq)]
pub struct ContentRange {
    /// `None` in an answer that refuses the range.
    pub start: Option<u64>,
    pub file_size: u64,
}

impl Answer {
    async fn read(mut response: Response, limit: u64) -> reqwest::Result<Self> {
        let status = response.status();
        let mut answer = Self {
            status,
            url: response.url().clone(),
            headers: std::mem::take(response.headers_mut()),
            response,
            body: Bytes::new(),
            surplus: Bytes::new(),
        };
        answer.advance(if status.is_success() { limit } else { MAX_REFUSAL_BYTES }).await?;
        Ok(answer)
    }

    pub fn header(&self, name: impl AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The time that a header gives.
    pub fn time(&self, name: impl AsHeaderName) -> Option<Timestamp> {
        DateTimeParser::new().parse_timestamp(self.header(name)?).ok()
    }

    /// The time of the answer by the server's own clock, or by this machine's if the server does not say.
    pub fn server_time(&self) -> Timestamp {
        self.time(DATE).unwrap_or_else(Timestamp::now)
    }

    /// Replaces the body with up to `limit` further bytes.
    pub async fn advance(&mut self, limit: u64) -> reqwest::Result<()> {
        let expected = self.response.content_length().unwrap_or(0) + self.surplus.len() as u64;
        let mut body = Vec::with_capacity(expected.min(limit) as usize);
        loop {
            let room = limit as usize - body.len();
            body.extend_from_slice(&self.surplus.split_to(self.surplus.len().min(room)));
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

    pub fn content_range(&self) -> Option<ContentRange> {
        let (range, size) = self.header(CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
        Some(ContentRange { start: range.split('-').next()?.parse().ok(), file_size: size.parse().ok()? })
    }

    /// Whether the ETag, if there is one, is this. Not every server honours If-Match.
    pub fn has_etag(&self, expected: &str) -> bool {
        self.header(ETAG).is_none_or(|etag| etag.trim_matches('"') == expected.trim_matches('"'))
    }

    /// How long the server asks to be left alone, by `Retry-After` or by the `t` of `RateLimit`.
    fn pause(&self) -> Option<Duration> {
        let reset = || self.header("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
        self.header(RETRY_AFTER).or_else(reset)?.parse().ok().map(Duration::from_secs)
    }
}

/// Asks for `len` bytes at `offset`. `len` must not be zero.
pub fn ranged(request: RequestBuilder, offset: u64, len: u64) -> RequestBuilder {
    request.header(RANGE, format!("bytes={offset}-{}", offset + len - 1))
}

/// Parses an HTTP or HTTPS URL. The error names `setting`, and not the text.
pub fn parse_url(setting: &str, text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| Error::NotHttp { setting: setting.into() })
}

/// A failure that may pass.
struct Setback {
    /// What to report if it does not.
    error: Error,
    attempts: u32,
    least_wait: Duration,
}

impl Web {
    /// With `ca_bundle`, those PEM certificates are trusted in place of the system's.
    pub fn new(settings: SettingNames, ca_bundle: Option<&str>) -> Result<Self> {
        let mut client = Client::builder()
            .user_agent(concat!("millrace/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(5))
            .read_timeout(Duration::from_secs(60));
        if let Some(pem) = ca_bundle {
            let certificates = Certificate::from_pem_bundle(pem.as_bytes()).unwrap_or_default();
            if certificates.is_empty() {
                return Err(Error::NotPem { setting: settings.ca_bundle });
            }
            client = client.tls_certs_only(certificates);
        }
        let client = client.build().map_err(|error| Error::NoClient { cause: with_causes(error) })?;
        Ok(Self { client, settings })
    }

    /// Asks until the answer is one that asking again would not change. The answer holds up to `limit` bytes.
    pub async fn send(
        &self,
        limit: u64,
        request: impl Fn(&Client) -> Result<RequestBuilder>,
    ) -> Result<Answer> {
        let mut attempt = 0;
        loop {
            let request = request(&self.client)?;
            let exchange = async { Answer::read(request.send().await?, limit).await };
            let setback = match exchange.await {
                Ok(answer) => match self.setback_in(&answer) {
                    Some(setback) => setback,
                    None => return Ok(answer),
                },
                Err(error) => self.setback_of(error)?,
            };
            if attempt + 1 >= setback.attempts {
                return Err(setback.error);
            }
            let backoff = (FIRST_WAIT * (1 << attempt)).mul_f32(0.75 + fastrand::f32() / 2.0);
            tokio::time::sleep(backoff.max(setback.least_wait).min(LONGEST_WAIT)).await;
            attempt += 1;
        }
    }

    fn setback_in(&self, answer: &Answer) -> Option<Setback> {
        let attempts = match answer.status.as_u16() {
            429 | 503 => THROTTLED_ATTEMPTS,
            408 | 500..600 => ATTEMPTS,
            _ => return None,
        };
        let error = Error::KeepsFailing { status: answer.status, setting: self.settings.server };
        Some(Setback { error, attempts, least_wait: answer.pause().unwrap_or_default() })
    }

    /// Fails if trying again cannot help.
    fn setback_of(&self, error: reqwest::Error) -> Result<Setback> {
        let host = error.url().and_then(Url::host_str).unwrap_or("the server").to_owned();
        let is_untrusted = is_about_certificate(&error);
        let cause = with_causes(error.without_url());
        if is_untrusted {
            return Err(Error::Untrusted { host, cause, setting: self.settings.ca_bundle });
        }
        let error = Error::Unreachable { host, cause, setting: self.settings.server };
        Ok(Setback { error, attempts: ATTEMPTS, least_wait: Duration::ZERO })
    }

    /// A GET that follows redirects. `prepare` sees each URL, and so decides who gets a credential.
    pub async fn get(
        &self,
        mut url: Url,
        limit: u64,
        prepare: impl Fn(&Url, RequestBuilder) -> RequestBuilder,
    ) -> Result<Answer> {
        let setting = self.settings.server;
        for _ in 0..=MAX_REDIRECTS {
            let answer = self.send(limit, |client| Ok(prepare(&url, client.get(url.clone())))).await?;
            let next = answer.header(LOCATION).filter(|_| answer.status.is_redirection());
            let Some(next) = next.and_then(|next| url.join(next).ok()) else { return Ok(answer) };
            if url.scheme() != "http" && next.scheme() != "https" {
                return Err(Error::InsecureRedirect { setting });
            }
            url = next;
        }
        Err(Error::TooManyRedirects { limit: MAX_REDIRECTS, setting })
    }
}

fn is_about_certificate(error: &(dyn std::error::Error + 'static)) -> bool {
    if let Some(tls) = error.downcast_ref::<rustls::Error>() {
        return matches!(tls, rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented);
    }
    // An `io::Error` leaves the error that it wraps out of the chain of sources.
    match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(wrapped) => is_about_certificate(wrapped),
        None => error.source().is_some_and(is_about_certificate),
    }
}
