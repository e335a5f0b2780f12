//! One prefix of one bucket: sending it signed requests, listing it, and reading ranges of its objects.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::{Client, RequestBuilder, Url, header::IF_MATCH};
pub use rusty_s3::actions::list_objects_v2::ListObjectsContent as ListedObject;
use rusty_s3::{Credentials, S3Action, UrlStyle, actions::ListObjectsV2};

use super::{
    credentials::{Provider, WebIdentity},
    wording::Wording,
};
use crate::{
    Error, Result, Secrets,
    error::with_causes,
    web::{Answer, MAX_DOCUMENT_BYTES, SettingNames, Web, parse_url, ranged},
    xml,
};

pub(super) const SIGNATURE_LIFE: Duration = Duration::from_secs(900);
/// How often one request tries renewed credentials.
const RENEWALS: u32 = 3;

/// Where a bucket is, and how to sign for it.
pub struct Settings {
    /// `s3://bucket/prefix`
    pub url: String,
    /// The S3 server. Without one, the bucket is at AWS itself.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// Whether the bucket's name goes in the path. By default it does if there is an endpoint, or the name has a dot.
    pub path_style: Option<bool>,
    pub ca_bundle: Option<String>,
    pub secrets: Secrets,
    pub identity: Option<WebIdentity>,
}

/// One page of a listing.
pub struct Page {
    pub objects: Vec<ListedObject>,
    pub next_token: Option<String>,
    /// When the page was made, by the server's clock.
    pub listed_at: Timestamp,
}

/// The keys beneath one prefix of one bucket.
pub struct Bucket {
    web: Web,
    pub(super) urls: rusty_s3::Bucket,
    /// The prefix. It is empty or ends in `/`, so that `m` does not match `m-old/`.
    pub(super) prefix: String,
    provider: Provider,
    pub(super) wording: &'static Wording,
}

impl Bucket {
    /// Checks the settings, and sends nothing yet.
    pub fn new(settings: Settings, wording: &'static Wording) -> Result<Self> {
        let Settings { url, endpoint, region, path_style, ca_bundle, secrets, identity } = settings;
        let rest = url.strip_prefix("s3://").filter(|rest| !rest.is_empty() && !rest.starts_with('/'));
        let rest = rest.ok_or_else(|| Error::NotS3Url { url: url.clone(), setting: wording.url })?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix =
            if prefix.is_empty() || prefix.ends_with('/') { prefix.into() } else { format!("{prefix}/") };

        let region = region.unwrap_or_else(|| "us-east-1".into());
        let is_path_style = path_style.unwrap_or(endpoint.is_some() || name.contains('.'));
        let style = if is_path_style { UrlStyle::Path } else { UrlStyle::VirtualHost };
        let endpoint = endpoint.unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
        let base = parse_url(wording.endpoint, &format!("{}/", endpoint.trim_end_matches('/')))?;
        let urls = rusty_s3::Bucket::new(base, style, name.to_owned(), region.clone()).map_err(|error| {
            Error::BadBucket {
                cause: with_causes(error),
                url_setting: wording.url,
                path_style_setting: wording.path_style,
            }
        })?;

        let names = SettingNames { server: wording.endpoint, ca_bundle: wording.ca_bundle };
        let web = Web::new(names, ca_bundle.as_deref())?;
        Ok(Self { web, urls, prefix, provider: Provider::new(secrets, identity, region, wording), wording })
    }

    /// Names the prefix and its server. It is part of the digest of an import's listing, so its form must not change.
    pub fn location(&self) -> String {
        let base = self.urls.base_url();
        let host = base.host_str().unwrap_or_default();
        let port = base.port().map(|port| format!(":{port}")).unwrap_or_default();
        format!("s3://{}/{} at {host}{port}", self.urls.name(), self.prefix)
    }

    /// The key of a path beneath the prefix.
    pub fn key(&self, path: &str) -> String {
        format!("{}{path}", self.prefix)
    }

    /// The path of a key, if it is beneath the prefix.
    pub fn path<'a>(&self, key: &'a str) -> Option<&'a str> {
        key.strip_prefix(&self.prefix)
    }

    /// Returns only a successful answer. A refusal is tried again if the credentials have been renewed since.
    pub(super) async fn send(
        &self,
        limit: u64,
        request: impl Fn(&Client, Option<&Credentials>) -> Result<RequestBuilder>,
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
                return Err(self.refusal(&answer, (*keys).as_ref()));
            }
            keys = renewed;
            renewals += 1;
        }
    }

    /// GETs a document from a URL that `sign` makes.
    pub(super) async fn document(&self, sign: impl Fn(Option<&Credentials>) -> Url) -> Result<Answer> {
        self.send(MAX_DOCUMENT_BYTES, |client, keys| Ok(client.get(sign(keys)))).await
    }

    fn refusal(&self, answer: &Answer, keys: Option<&Credentials>) -> Error {
        let wording = self.wording;
        let code = xml::text(&answer.body, "Code").unwrap_or_default();
        let advice = match (answer.status.as_u16(), code.as_str()) {
            (412 | 416, _) | (_, "NoSuchKey") => return Error::ObjectChanged,
            (_, "NoSuchBucket") => format!("check the bucket in {}", wording.url),
            (_, "NoSuchUpload") => {
                "a lifecycle rule or another export of the same file has aborted the upload".into()
            }
            (_, "InvalidObjectState") => wording.cold_object.into(),
            (301 | 307, _) | (_, "AuthorizationQueryParametersError" | "AuthorizationHeaderMalformed") => {
                format!("check {}", wording.region)
            }
            (401 | 403, _) if keys.is_none() => wording.no_keys.into(),
            (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => wording.wrong_keys.into(),
            _ => format!("check {}", wording.endpoint),
        };
        Error::Refused { status: answer.status, code, advice }
    }

    pub(super) fn not_s3(&self, code: Option<String>) -> Error {
        Error::NotS3 { location: self.location(), code, setting: self.wording.endpoint }
    }

    /// Asks for a range of an object, provided that it still has this ETag. The caller must check what the answer holds.
    pub async fn get_range(&self, key: &str, etag: &str, offset: u64, len: u64) -> Result<Answer> {
        self.send(len, |client, keys| {
            let url = self.urls.get_object(keys, key).sign(SIGNATURE_LIFE);
            Ok(ranged(client.get(url), offset, len).header(IF_MATCH, etag))
        })
        .await
    }

    /// A page of all that is beneath the prefix. `token` is from the page before.
    pub async fn list(&self, token: Option<&str>) -> Result<Page> {
        self.list_with(&self.prefix, token.map(|token| ("continuation-token", token))).await
    }

    /// One object, as a listing shows it now.
    pub async fn listed(&self, key: &str) -> Result<Option<ListedObject>> {
        let page = self.list_with(key, Some(("max-keys", "1"))).await?;
        Ok(page.objects.into_iter().find(|object| object.key == key))
    }

    /// Fails unless the prefix can be listed.
    pub(super) async fn check(&self) -> Result<()> {
        self.request_listing(&self.prefix, Some(("max-keys", "1"))).await?;
        Ok(())
    }

    /// A page of the keys that begin with `prefix`. `option` is a name and a value for the query.
    pub(super) async fn list_with(&self, prefix: &str, option: Option<(&str, &str)>) -> Result<Page> {
        let answer = self
            .request_listing(prefix, option)
            .await
            .map_err(|error| Error::CannotList { location: self.location(), source: error.into() })?;
        let page = in_aws_namespace(&answer.body).and_then(|xml| ListObjectsV2::parse_response(&xml).ok());
        let page = page.ok_or_else(|| self.not_s3(None))?;
        Ok(Page {
            objects: page.contents,
            next_token: page.next_continuation_token,
            listed_at: answer.server_time(),
        })
    }

    async fn request_listing(&self, prefix: &str, option: Option<(&str, &str)>) -> Result<Answer> {
        self.document(|keys| {
            let mut action = self.urls.list_objects_v2(keys);
            action.with_prefix(prefix);
            if let Some((name, value)) = option {
                action.query_mut().insert(name, value);
            }
            action.sign(SIGNATURE_LIFE)
        })
        .await
    }
}

/// The parser insists on AWS's XML namespace, and look-alikes give another or none.
fn in_aws_namespace(listing: &[u8]) -> Option<String> {
    let (_, rest) = str::from_utf8(listing).ok()?.split_once("<ListBucketResult")?.1.split_once('>')?;
    Some(format!("<ListBucketResult xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">{rest}"))
}
