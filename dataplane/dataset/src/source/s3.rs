//! S3 and its look-alikes. The credentials are the ones given, or none: no ambient identity is ever tried.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use reqwest::{
    Certificate, Client, RequestBuilder, StatusCode,
    header::{ETAG, IF_MATCH, RANGE},
};
use rusty_s3::{Bucket, Credentials, S3Action, UrlStyle, actions::ListObjectsV2};

use super::{Kind, Object, Source};

const SIGNATURE_LIFE: Duration = Duration::from_secs(900);
const ATTEMPTS: u32 = 6;

pub struct Settings {
    /// `s3://bucket/prefix`
    pub url: String,
    /// Without one, AWS itself. With one, buckets are addressed by path.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// PEM certificates to trust in place of the system's.
    pub ca_bundle: Option<String>,
}

pub struct S3 {
    client: Client,
    bucket: Bucket,
    /// Empty, or ending in `/`, so that `m` does not match `m-old/`.
    prefix: String,
    credentials: Option<Credentials>,
}

fn variable(name: &str) -> Option<String> {
    // A Secret made with `echo` ends in a newline.
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl S3 {
    /// Credentials, and defaults for the endpoint and region, come from the usual `AWS_` variables.
    pub fn new(settings: Settings) -> Result<Self> {
        let rest =
            settings.url.strip_prefix("s3://").filter(|rest| !rest.is_empty() && !rest.starts_with('/'));
        let rest = rest.with_context(|| {
            format!("spec.source.s3.url {:?} must look like s3://bucket/prefix/", settings.url)
        })?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix =
            if prefix.is_empty() || prefix.ends_with('/') { prefix.into() } else { format!("{prefix}/") };

        let region =
            settings.region.or_else(|| variable("AWS_REGION")).or_else(|| variable("AWS_DEFAULT_REGION"));
        let region = region.unwrap_or_else(|| "us-east-1".into());
        let custom = settings
            .endpoint
            .or_else(|| variable("AWS_ENDPOINT_URL_S3"))
            .or_else(|| variable("AWS_ENDPOINT_URL"));
        let style =
            if custom.is_some() || name.contains('.') { UrlStyle::Path } else { UrlStyle::VirtualHost };
        let endpoint = custom.unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
        let bucket = format!("{}/", endpoint.trim_end_matches('/'))
            .parse()
            .ok()
            .and_then(|url| Bucket::new(url, style, name.to_owned(), region).ok());
        let bucket = bucket.with_context(|| {
            format!("spec.source.s3.endpoint {endpoint:?} must look like https://host:port")
        })?;

        let credentials = match (
            variable("AWS_ACCESS_KEY_ID"),
            variable("AWS_SECRET_ACCESS_KEY"),
            variable("AWS_SESSION_TOKEN"),
        ) {
            (Some(key), Some(secret), Some(token)) => Some(Credentials::new_with_token(key, secret, token)),
            (Some(key), Some(secret), None) => Some(Credentials::new(key, secret)),
            (None, None, _) => None,
            _ => bail!("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither"),
        };
        let mut client = Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(5))
            .read_timeout(Duration::from_secs(30));
        if let Some(pem) = settings.ca_bundle {
            let certificates =
                Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|found| !found.is_empty());
            client = client
                .tls_certs_only(certificates.context("spec.source.s3.caBundle must hold PEM certificates")?);
        }
        Ok(Self { client: client.build()?, bucket, prefix, credentials })
    }

    /// Sends a request until it succeeds or fails for good, and returns the body and the ETag.
    async fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<(Bytes, Option<String>)> {
        let mut attempt = 1;
        loop {
            let exchange = async {
                let response = request().send().await?;
                let etag =
                    response.headers().get(ETAG).and_then(|etag| etag.to_str().ok()).map(str::to_owned);
                Ok::<_, reqwest::Error>((response.status(), etag, response.bytes().await?))
            };
            let passing = match exchange.await {
                Ok((status, etag, body)) if status.is_success() => return Ok((body, etag)),
                Ok((status, _, body))
                    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS =>
                {
                    self.refusal(status, &body)
                }
                Ok((status, _, body)) => return Err(self.refusal(status, &body)),
                // The URL holds a signature, and must not reach a log or a condition.
                Err(error) => match format!("{:#}", anyhow!(error.without_url())) {
                    text if text.contains("certificate") => {
                        bail!("{text}; put the server's authority in spec.source.s3.caBundle")
                    }
                    text => anyhow!(
                        "cannot reach {}: {text}; check spec.source.s3.endpoint",
                        self.bucket.base_url()
                    ),
                },
            };
            if attempt == ATTEMPTS {
                return Err(passing);
            }
            tokio::time::sleep(Duration::from_millis(100 << attempt)).await;
            attempt += 1;
        }
    }

    /// Only the error's code is repeated: the endpoint may be any server, and its reply anything.
    fn refusal(&self, status: StatusCode, body: &[u8]) -> anyhow::Error {
        let body = String::from_utf8_lossy(body);
        let code = body
            .split_once("<Code>")
            .and_then(|(_, rest)| rest.split_once("</Code>"))
            .map_or("", |(code, _)| code);
        let advice = match (status.as_u16(), code) {
            (412, _) | (_, "NoSuchKey") => "the object changed during the import; try again",
            (_, "NoSuchBucket") => "check the bucket in spec.source.s3.url",
            (301 | 307, _) | (_, "AuthorizationQueryParametersError") => "check spec.source.s3.region",
            (401 | 403, _) if self.credentials.is_none() => {
                "give AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (spec.source.s3.secretName)"
            }
            (401 | 403, _) => "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (spec.source.s3.secretName)",
            _ => "check spec.source.s3.endpoint",
        };
        anyhow!("the server answered {status} {code:.64}: {advice}")
    }
}

#[async_trait]
impl Source for S3 {
    fn location(&self) -> String {
        format!("s3://{}/{} at {}", self.bucket.name(), self.prefix, self.bucket.base_url().authority())
    }

    async fn list(&self) -> Result<Vec<Object>> {
        let (mut objects, mut token) = (Vec::new(), None::<String>);
        loop {
            let mut action = self.bucket.list_objects_v2(self.credentials.as_ref());
            action.with_prefix(&self.prefix);
            token.iter().for_each(|token| action.with_continuation_token(token));
            let listed = self.send(|| self.client.get(action.sign(SIGNATURE_LIFE))).await;
            let (body, _) = listed.with_context(|| format!("cannot list {}", self.location()))?;
            let page = ListObjectsV2::parse_response(&String::from_utf8_lossy(&body)).ok();
            let page = page.with_context(|| {
                format!("{} did not answer as S3 does: check spec.source.s3.endpoint", self.location())
            })?;
            for item in page.contents {
                let path = item
                    .key
                    .strip_prefix(&self.prefix)
                    .with_context(|| format!("the key {:?} is outside the prefix", item.key))?;
                let (size, version) = item
                    .size
                    .zip(item.etag)
                    .with_context(|| format!("the listing has no size or ETag for {:?}", item.key))?;
                let (path, kind) = match path.strip_suffix('/') {
                    _ if path.is_empty() => continue,
                    Some(directory) if size == 0 => (directory, Kind::Directory),
                    _ => (path, Kind::File),
                };
                objects.push(Object { path: path.into(), kind, size, version });
            }
            match page.next_continuation_token.filter(|next| !next.is_empty()) {
                None => return Ok(objects),
                next if next == token => bail!("the listing of {} does not advance", self.location()),
                next => token = next,
            }
        }
    }

    async fn read(&self, object: &Object, offset: u64, len: u64) -> Result<Bytes> {
        let key = format!("{}{}", self.prefix, object.name());
        let action = self.bucket.get_object(self.credentials.as_ref(), &key);
        let range = format!("bytes={offset}-{}", offset + len - 1);
        let request = || {
            self.client
                .get(action.sign(SIGNATURE_LIFE))
                .header(RANGE, &range)
                .header(IF_MATCH, &object.version)
        };
        let (body, etag) = self.send(request).await.with_context(|| format!("cannot read {key:?}"))?;
        // Not every look-alike honours If-Match.
        let same = etag.is_none_or(|etag| etag.trim_matches('"') == object.version.trim_matches('"'));
        ensure!(same && body.len() as u64 == len, "{key:?} changed during the import; try again");
        Ok(body)
    }
}
