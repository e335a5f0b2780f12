//! `object_store`'s S3 client, with its requests sent through a [`Bucket`].
//!
//! The library is given no address and no credentials, so it cannot look for any. The bucket supplies both, and with
//! them three things that the library lacks:
//! - Any key. The library's paths cannot hold a control character or a prefix such as `a//b`, so paths are escaped on
//!   the way in and unescaped here.
//! - New credentials after a refusal, and the pauses that a server asks for.
//! - A `Content-MD5` on each body, which every server checks and Object Lock requires.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::{
    HeaderValue, Method, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, RANGE},
    request::Parts,
};
use http_body_util::BodyExt;
use md5::{Digest, Md5};
use object_store::{
    ClientOptions, RetryConfig, StaticCredentialProvider,
    aws::{AmazonS3, AmazonS3Builder, AwsAuthorizer, AwsCredential},
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse,
        HttpService,
    },
    path::Path,
};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::Url;
use rusty_s3::Credentials;

use super::bucket::Bucket;
use crate::{Error, Result, error::with_causes, web::MAX_DOCUMENT_BYTES, xml};

/// What the library takes for the bucket's address. Nothing is ever sent there.
const PLACEHOLDER: &str = "https://bucket.invalid";

/// In a request's extensions: how many bytes of the answer to take, if it is not a document.
#[derive(Clone, Copy)]
pub(super) struct BodyLimit(pub u64);

/// The objects beneath a bucket's prefix.
pub(super) struct Objects {
    pub bucket: Arc<Bucket>,
    pub store: AmazonS3,
}

impl Objects {
    pub fn new(bucket: Bucket) -> Result<Self> {
        let bucket = Arc::new(bucket);
        let no_keys = AwsCredential { key_id: String::new(), secret_key: String::new(), token: None };
        let store = AmazonS3Builder::new()
            .with_bucket_name(bucket.urls.name())
            .with_endpoint(PLACEHOLDER)
            .with_virtual_hosted_style_request(true)
            .with_credentials(Arc::new(StaticCredentialProvider::new(no_keys)))
            .with_skip_signature(true)
            .with_disable_bulk_delete(true)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_http_connector(Sender(bucket.clone()))
            .build()
            .map_err(|error| Error::NoClient { cause: with_causes(error) })?;
        Ok(Self { bucket, store })
    }

    /// Sends a request that the library has no call for, or not with these headers.
    pub async fn request(
        &self,
        head: http::request::Builder,
        path: &str,
        query: &str,
        body: Bytes,
    ) -> anyhow::Result<Bytes> {
        let path = utf8_percent_encode(escaped(path).as_ref(), NON_ALPHANUMERIC).to_string();
        let request = head.uri(format!("{PLACEHOLDER}/{path}{query}")).body(body.into())?;
        let response = Sender(self.bucket.clone()).call(request).await?;
        Ok(response.into_body().bytes().await?)
    }

    /// The bucket's own error, if the library is passing one on. Otherwise the library could not read the answer.
    pub fn error(&self, error: object_store::Error) -> Error {
        let error = anyhow::Error::new(error);
        let own = error.chain().find_map(|cause| cause.downcast_ref::<Error>());
        own.cloned().unwrap_or_else(|| self.bucket.not_s3(None))
    }
}

/// The size of an object whose server did not give one.
pub(super) const UNKNOWN_SIZE: u64 = u64::MAX;

/// The library's name for a path beneath the prefix. It is all one segment, since the library drops empty ones.
pub(super) fn escaped(path: &str) -> Path {
    Path::from_iter([path])
}

#[derive(Clone)]
struct Sender(Arc<Bucket>);

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.location())
    }
}

impl HttpConnector for Sender {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Sender {
    async fn call(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        head.headers.remove(CONTENT_LENGTH);
        if head.method == Method::PUT {
            head.headers.insert("content-md5", md5(body.clone()).await?);
        }
        self.send(head, body).await.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))
    }
}

async fn md5(body: Bytes) -> std::result::Result<HeaderValue, HttpError> {
    let digest = tokio::task::spawn_blocking(move || BASE64_STANDARD.encode(Md5::digest(body))).await;
    let digest = digest.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
    digest.try_into().map_err(|error| HttpError::new(HttpErrorKind::InvalidRequest, error))
}

/// Gives the answer to a ranged read the form that the library insists on. A server may send its `len` bytes in chunks,
/// or answer 200 and begin at the object's start. The library still checks that they are the bytes that it asked for.
fn describe_range(response: &mut HttpResponse, len: usize) {
    response.headers_mut().insert(CONTENT_LENGTH, len.into());
    if response.status() == StatusCode::OK
        && let Some(last) = len.checked_sub(1)
        && let Ok(range) = format!("bytes 0-{last}/{len}").try_into()
    {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        response.headers_mut().insert(CONTENT_RANGE, range);
    }
}

impl Sender {
    async fn send(&self, head: Parts, body: Bytes) -> Result<HttpResponse> {
        let bucket = &self.0;
        let url = self.real_url(&head);
        let limit = head.extensions.get::<BodyLimit>().map_or(MAX_DOCUMENT_BYTES, |limit| limit.0);
        let answer = bucket
            .send(limit, |client, keys| {
                let request = client.request(head.method.clone(), url.clone());
                let request = request.headers(self.signed_headers(&head, &url, keys)?);
                Ok(match head.method {
                    Method::PUT | Method::POST => {
                        request.header(CONTENT_LENGTH, body.len()).body(body.clone())
                    }
                    _ => request,
                })
            })
            .await?;

        // A server sends its status before it completes an upload, so a failure comes in the body.
        if head.method == Method::POST
            && let Some(code) = xml::text(&answer.body, "Code")
        {
            return Err(bucket.not_s3(Some(code)));
        }

        let len = answer.body.len();
        let mut response = HttpResponse::new(answer.body.into());
        *response.status_mut() = answer.status;
        *response.headers_mut() = answer.headers;
        if head.headers.contains_key(RANGE) {
            describe_range(&mut response, len);
        }
        // The library insists on these two, and some gateways leave them out.
        if head.method == Method::PUT && head.uri.query().is_none_or(str::is_empty) {
            response.headers_mut().entry(ETAG).or_insert(HeaderValue::from_static(""));
        } else if head.method == Method::HEAD {
            response.headers_mut().entry(CONTENT_LENGTH).or_insert(UNKNOWN_SIZE.into());
        }
        Ok(response)
    }

    fn real_url(&self, head: &Parts) -> Url {
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        // Once for the URL, and once for `escaped`.
        let path = decoded(&decoded(head.uri.path().trim_start_matches('/')));
        let mut url = self.0.urls.object_url(&self.0.key(&path));
        url.set_query(head.uri.query());
        url
    }

    fn signed_headers(&self, head: &Parts, url: &Url, keys: Option<&Credentials>) -> Result<http::HeaderMap> {
        let Some(keys) = keys else { return Ok(head.headers.clone()) };
        let credential = AwsCredential {
            key_id: keys.key().into(),
            secret_key: keys.secret().into(),
            token: keys.token().map(Into::into),
        };
        let mut request = HttpRequest::from_parts(head.clone(), HttpRequestBody::empty());
        *request.uri_mut() =
            url.as_str().parse().map_err(|_| Error::NotHttp { setting: self.0.wording.endpoint.into() })?;
        AwsAuthorizer::new(&credential, "s3", self.0.urls.region())
            .with_sign_payload(false)
            .try_authorize(&mut request, None)
            .map_err(|_| Error::UnsendableKeys)?;
        Ok(request.into_parts().0.headers)
    }
}
