//! S3 and its look-alikes.

mod leftovers;
mod upload;
mod writing;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use futures::future::try_join_all;
use jiff::Timestamp;
use reqwest::{
    Client, RequestBuilder, StatusCode,
    header::{IF_MATCH, LAST_MODIFIED},
};
use rusty_s3::{
    Bucket, Credentials, S3Action, UrlStyle,
    actions::{ListObjectsV2, list_objects_v2::ListObjectsContent},
};

pub use self::writing::S3Archive;
pub use super::aws::WebIdentity;
use super::{
    Changed, Filter, Kind, Listing, Object, Range, Secrets, Source,
    aws::Provider,
    validators::{is_settled, is_strong, server_time, time_in, unrepeatable},
    web::{Answer, MAX_DOCUMENT_BYTES, Web, element, parse_url, ranged},
};

const SIGNATURE_LIFE: Duration = Duration::from_secs(900);
/// How often one request tries renewed credentials.
const RENEWALS: u32 = 3;

pub struct Settings {
    /// `s3://bucket/prefix`
    pub url: String,
    /// Without one, AWS itself.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// By default, wherever there is an endpoint or the bucket's name has a dot.
    pub path_style: Option<bool>,
    pub ca_bundle: Option<String>,
    pub secrets: Secrets,
    pub identity: Option<WebIdentity>,
}

/// What a listing tells of an object, besides its size.
#[derive(PartialEq)]
struct Version<'a> {
    etag: &'a str,
    modified: Option<Timestamp>,
}

impl<'a> Version<'a> {
    fn of(item: &'a ListObjectsContent) -> Option<Self> {
        let modified = item.last_modified.as_ref().and_then(|time| time.parse().ok());
        Some(Self { etag: item.etag.as_deref()?, modified })
    }

    /// A line for each field, and a third unless both are sound.
    fn encode(&self, now: Timestamp) -> String {
        let modified = self.modified.map(|time| time.to_string()).unwrap_or_default();
        if is_strong(self.etag) && self.modified.is_some_and(|time| is_settled(time, now)) {
            format!("{}\n{modified}", self.etag)
        } else {
            format!("{}\n{modified}\n{}", self.etag, unrepeatable())
        }
    }

    fn decode(text: &'a str) -> Self {
        let mut lines = text.split('\n');
        Self {
            etag: lines.next().unwrap_or_default(),
            modified: lines.next().and_then(|time| time.parse().ok()),
        }
    }
}

struct Page {
    items: Vec<ListObjectsContent>,
    next_token: Option<String>,
    listed_at: Timestamp,
}

pub struct S3 {
    web: Web,
    bucket: Bucket,
    /// Empty, or ending in `/`, so that `m` does not match `m-old/`.
    prefix: String,
    provider: Provider,
}

impl S3 {
    pub fn new(
        Settings { url, endpoint, region, path_style, ca_bundle, secrets, identity }: Settings,
    ) -> Result<Self> {
        let rest = url.strip_prefix("s3://").filter(|rest| !rest.is_empty() && !rest.starts_with('/'));
        let rest =
            rest.with_context(|| format!("spec.source.s3.url {url:?} must look like s3://bucket/prefix/"))?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix =
            if prefix.is_empty() || prefix.ends_with('/') { prefix.into() } else { format!("{prefix}/") };

        let region = region.unwrap_or_else(|| "us-east-1".into());
        let style = if path_style.unwrap_or(endpoint.is_some() || name.contains('.')) {
            UrlStyle::Path
        } else {
            UrlStyle::VirtualHost
        };
        let endpoint = endpoint.unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
        let base = parse_url("spec.source.s3.endpoint", &format!("{}/", endpoint.trim_end_matches('/')))?;
        let bucket = Bucket::new(base, style, name.to_owned(), region.clone())
            .context("check the bucket in spec.source.s3.url, and spec.source.s3.pathStyle")?;
        let web = Web::new("spec.source.s3", "endpoint", ca_bundle.as_deref())?;
        Ok(Self { web, bucket, prefix, provider: Provider::new(secrets, identity, region) })
    }

    /// Returns only a successful answer.
    async fn send(
        &self,
        limit: u64,
        request: impl Fn(&Client, Option<&Credentials>) -> RequestBuilder,
    ) -> Result<Answer> {
        let mut keys = self.provider.keys(&self.web, None).await?;
        let mut renewals = 0;
        loop {
            let answer = self.web.send(limit, |client| request(client, (*keys).as_ref())).await?;
            if answer.status.is_success() {
                return Ok(answer);
            }
            let may_renew = matches!(answer.status.as_u16(), 400 | 401 | 403) && renewals < RENEWALS;
            let renewed = self.provider.keys(&self.web, may_renew.then_some(&keys)).await?;
            if !may_renew || renewed == keys {
                return Err(refusal(&answer, keys.is_some()));
            }
            keys = renewed;
            renewals += 1;
        }
    }

    fn key(&self, path: &str) -> String {
        format!("{}{path}", self.prefix)
    }

    async fn read(&self, range: &Range<'_>) -> Result<Bytes> {
        let key = self.key(&range.object.name());
        let listed = Version::decode(&range.object.version);
        let request = |client: &Client, keys: Option<&Credentials>| {
            let url = self.bucket.get_object(keys, &key).sign(SIGNATURE_LIFE);
            ranged(client.get(url), range.offset, range.len).header(IF_MATCH, listed.etag)
        };
        let answer = self.send(range.len, request).await.with_context(|| format!("cannot read {key:?}"))?;
        ensure!(answer.has_etag(listed.etag), range.changed());
        let times = time_in(&answer, LAST_MODIFIED).zip(listed.modified);
        // Some servers' listings and headers always differ, so only another listing shows a change.
        if range.len < range.object.size
            && times.is_some_and(|(sent, listed)| sent.as_second() != listed.as_second())
        {
            let item = self.listed(&key).await?;
            ensure!(item.as_ref().and_then(Version::of) == Some(listed), range.changed());
        }
        answer.into_range(range)
    }
}

/// The parser insists on AWS's XML namespace, and look-alikes give another or none.
fn in_aws_namespace(listing: &[u8]) -> Option<String> {
    let (_, rest) = str::from_utf8(listing).ok()?.split_once("<ListBucketResult")?.1.split_once('>')?;
    Some(format!("<ListBucketResult xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">{rest}"))
}

#[derive(Debug, thiserror::Error)]
#[error("the server answered {status} {code:.64}: {advice}")]
struct Refusal {
    status: StatusCode,
    code: String,
    advice: &'static str,
}

fn has_status(error: &anyhow::Error, expected: StatusCode) -> bool {
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.status == expected)
}

fn refusal(answer: &Answer, has_keys: bool) -> anyhow::Error {
    let code = element(&answer.body, "Code").unwrap_or_default();
    let advice = match (answer.status.as_u16(), code) {
        (412 | 416, _) | (_, "NoSuchKey") => return Changed("the object".into()).into(),
        (_, "NoSuchBucket") => "check the bucket in spec.source.s3.url",
        (_, "NoSuchUpload") => "a lifecycle rule or another export of the same file has aborted the upload",
        (_, "InvalidObjectState") => "restore the object from its archive, or leave it out with spec.exclude",
        (301 | 307, _) | (_, "AuthorizationQueryParametersError") => "check spec.source.s3.region",
        (401 | 403, _) if !has_keys => {
            "give AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (spec.source.s3.secretName), or set spec.source.s3.serviceAccountName"
        }
        (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => {
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (spec.source.s3.secretName) or the role, and their rights"
        }
        _ => "check spec.source.s3.endpoint",
    };
    Refusal { status: answer.status, code: code.into(), advice }.into()
}

impl S3 {
    async fn list_page(
        &self,
        request: impl Fn(&Client, Option<&Credentials>) -> RequestBuilder,
    ) -> Result<Page> {
        let answer = self
            .send(MAX_DOCUMENT_BYTES, request)
            .await
            .with_context(|| format!("cannot list {}", self.location()))?;
        let page = in_aws_namespace(&answer.body).and_then(|xml| ListObjectsV2::parse_response(&xml).ok());
        let page = page.with_context(|| {
            format!("{} did not answer as S3 does: check spec.source.s3.endpoint", self.location())
        })?;
        Ok(Page {
            items: page.contents,
            next_token: page.next_continuation_token,
            listed_at: server_time(&answer),
        })
    }

    /// One object, as a listing shows it now.
    async fn listed(&self, key: &str) -> Result<Option<ListObjectsContent>> {
        let request = |client: &Client, keys: Option<&Credentials>| {
            let mut action = self.bucket.list_objects_v2(keys);
            action.with_prefix(key);
            action.with_max_keys(1);
            client.get(action.sign(SIGNATURE_LIFE))
        };
        Ok(self.list_page(request).await?.items.into_iter().find(|item| item.key == key))
    }
}

#[async_trait]
impl Source for S3 {
    fn location(&self) -> String {
        let base = self.bucket.base_url();
        let port = base.port().map(|port| format!(":{port}")).unwrap_or_default();
        format!(
            "s3://{}/{} at {}{port}",
            self.bucket.name(),
            self.prefix,
            base.host_str().unwrap_or_default()
        )
    }

    async fn list(&self, _: &Filter) -> Result<Listing> {
        let mut objects = Vec::new();
        let mut token = None::<String>;
        loop {
            let request = |client: &Client, keys: Option<&Credentials>| {
                let mut action = self.bucket.list_objects_v2(keys);
                action.with_prefix(&self.prefix);
                token.iter().for_each(|token| action.with_continuation_token(token));
                client.get(action.sign(SIGNATURE_LIFE))
            };
            let page = self.list_page(request).await?;
            for item in page.items {
                let path = item
                    .key
                    .strip_prefix(&self.prefix)
                    .with_context(|| format!("the key {:?} is outside the prefix", item.key))?;
                let (size, version) = item
                    .size
                    .zip(Version::of(&item))
                    .with_context(|| format!("the listing has no size or ETag for {:?}", item.key))?;
                objects.push(match path.strip_suffix('/') {
                    _ if path.is_empty() => continue,
                    Some(directory) if size == 0 => Object::new(directory.as_bytes(), Kind::Directory, 0, ""),
                    _ => Object::new(path.as_bytes(), Kind::File, size, &version.encode(page.listed_at)),
                });
            }
            match page.next_token.filter(|next| !next.is_empty()) {
                None => return Ok(Listing { objects, ..Listing::default() }),
                next if next == token => bail!(
                    "the listing of {} does not advance: check spec.source.s3.endpoint",
                    self.location()
                ),
                next => token = next,
            }
        }
    }

    async fn read_all(&self, ranges: &[Range<'_>]) -> Result<Vec<Bytes>> {
        try_join_all(ranges.iter().map(|range| self.read(range))).await
    }
}
