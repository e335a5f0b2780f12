//! Files named by their URLs.
//!
//! A file is read in ranges only if a splice would be noticed, by its SHA-256 or a strong ETag. Any other is
//! read from start to end in one response.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use parking_lot::Mutex;
use reqwest::{
    RequestBuilder, StatusCode, Url,
    header::{CONTENT_LENGTH, ETAG, LAST_MODIFIED},
};
use ring::digest::{self, SHA256};

use super::{
    Filter, Kind, Listing, Object, Range, Source,
    web::{Answer, Web, parse_url, ranged},
};

const CONCURRENT_PROBES: usize = 16;
const COUNTING_BYTES: u64 = 1 << 20;
const BROKEN: &str = "the download broke off: check spec.source.http.files";

pub struct File {
    pub url: String,
    /// By default, the last segment of the URL.
    pub path: Option<String>,
    pub sha256: Option<String>,
}

struct Wanted {
    url: Url,
    sha256: Option<[u8; 32]>,
}

/// A path and an offset.
type Position = (Box<[u8]>, u64);

pub struct Http {
    web: Web,
    files: HashMap<Box<[u8]>, Wanted>,
    /// Responses that are partly read.
    streams: Mutex<HashMap<Position, Answer>>,
}

impl Wanted {
    /// `None` if the server gives nothing to tell one version from the next.
    fn version(&self, answer: &Answer) -> Option<String> {
        let validator = || answer.header(ETAG).or(answer.header(LAST_MODIFIED));
        self.sha256
            .map(hex::encode)
            .or_else(|| Some(blake3::hash(format!("{} {}", self.url, validator()?).as_bytes()).to_string()))
    }
}

impl Http {
    pub fn new(files: Vec<File>, ca_bundle: Option<&str>) -> Result<Self> {
        ensure!(!files.is_empty(), "spec.source.http.files is empty");
        let mut wanted = HashMap::new();
        for (number, File { url, path, sha256 }) in files.into_iter().enumerate() {
            let field = format!("spec.source.http.files[{number}]");
            let url = parse_url(&format!("{field}.url"), &url)?;
            let sha256 = sha256.map(<[u8; 32] as hex::FromHex>::from_hex).transpose().ok();
            let sha256 = sha256.with_context(|| format!("{field}.sha256 must be 64 hexadecimal digits"))?;
            let last = || {
                percent_encoding::percent_decode_str(url.path().rsplit('/').next().unwrap_or_default())
                    .collect()
            };
            let path: Vec<u8> = path.map_or_else(last, String::into_bytes);
            ensure!(!path.is_empty(), "{field}.url does not end in a name: set {field}.path");
            ensure!(
                wanted.insert(path.into(), Wanted { url, sha256 }).is_none(),
                "an earlier file has the same path: set {field}.path"
            );
        }
        Ok(Self {
            web: Web::new("spec.source.http", "files", ca_bundle)?,
            files: wanted,
            streams: Mutex::default(),
        })
    }

    /// Returns only a successful answer, or one that says that the range is beyond the end.
    async fn get(&self, wanted: &Wanted, limit: u64, offset: Option<u64>) -> Result<Answer> {
        let dress = |_: &Url, request: RequestBuilder| {
            offset.into_iter().fold(request, |request, offset| ranged(request, offset, limit))
        };
        let answer = self.web.get(wanted.url.clone(), limit, dress).await?;
        match answer.status.as_u16() {
            200 | 206 | 416 => Ok(answer),
            _ => bail!("the server answered {}: check its url in spec.source.http.files", answer.status),
        }
    }

    async fn probe(&self, path: &[u8], wanted: &Wanted) -> Result<Object> {
        let mut answer = self.get(wanted, 1, Some(0)).await?;
        let ranged_size = answer
            .content_range()
            .filter(|_| answer.status == StatusCode::PARTIAL_CONTENT)
            .map(|(_, size)| size);
        if ranged_size.is_none() && answer.status != StatusCode::OK {
            answer = self.get(wanted, 1, None).await?;
        }
        let is_guarded =
            wanted.sha256.is_some() || answer.header(ETAG).is_some_and(|etag| !etag.starts_with("W/"));
        let (mut sha256, mut version) = (wanted.sha256, wanted.version(&answer));
        let size = match ranged_size.or_else(|| answer.header(CONTENT_LENGTH)?.parse().ok()) {
            Some(size) => size,
            None => {
                let (size, found) = measure(answer).await?;
                (sha256, version) = (sha256.or(Some(found)), version.or(Some(hex::encode(found))));
                size
            }
        };
        // A version that is never seen again makes each refresh read the file.
        let version = version.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)));
        let (sha256, sequential) =
            (sha256.map(|digest| Box::new(digest.into())), ranged_size.is_none() || !is_guarded);
        Ok(Object { sha256, sequential, ..Object::new(path, Kind::File, size, &version) })
    }

    async fn read(&self, range: &Range<'_>) -> Result<Bytes> {
        let Range { object, offset, len, .. } = *range;
        let wanted = self.files.get(&object.path).with_context(|| range.changed())?;
        let earlier = self.streams.lock().remove(&(object.path.clone(), offset));
        let answer = match earlier {
            Some(mut answer) => answer
                .advance(len)
                .await
                .map(|()| answer)
                .map_err(reqwest::Error::without_url)
                .context(BROKEN)?,
            None if object.sequential && offset > 0 => bail!(BROKEN),
            None => self.get(wanted, len, (!object.sequential).then_some(offset)).await?,
        };
        let is_same =
            wanted.version(&answer).map_or(object.sequential, |version| *version == *object.version);
        ensure!(is_same && answer.status.is_success(), range.changed());
        if !object.sequential {
            return answer.into_range(range);
        }
        ensure!(
            answer.body.len() as u64 == len && answer.has_more() == (offset + len < object.size),
            range.changed()
        );
        let body = answer.body.clone();
        if answer.has_more() {
            self.streams.lock().insert((object.path.clone(), offset + len), answer);
        }
        Ok(body)
    }
}

/// The size and SHA-256 of a body whose length the server does not state.
async fn measure(mut answer: Answer) -> Result<(u64, [u8; 32])> {
    let (mut size, mut digest) = (0, digest::Context::new(&SHA256));
    while !answer.body.is_empty() {
        size += answer.body.len() as u64;
        digest.update(&answer.body);
        answer.advance(COUNTING_BYTES).await.map_err(reqwest::Error::without_url).context(BROKEN)?;
    }
    Ok((size, digest.finish().as_ref().try_into()?))
}

#[async_trait]
impl Source for Http {
    /// Each file's version covers its URL.
    fn location(&self) -> String {
        "spec.source.http".into()
    }

    async fn list(&self, filter: &Filter) -> Result<Listing> {
        let probe = async |path: &[u8], wanted: &Wanted| match filter.keeps(path) {
            true => self
                .probe(path, wanted)
                .await
                .with_context(|| format!("cannot read {:?}", String::from_utf8_lossy(path))),
            false => Ok(Object::new(path, Kind::File, 0, "")),
        };
        let probes: Vec<_> = self.files.iter().map(|(path, wanted)| probe(path, wanted)).collect();
        let objects = stream::iter(probes).buffer_unordered(CONCURRENT_PROBES).try_collect().await?;
        Ok(Listing { objects, ..Listing::default() })
    }

    async fn read_all(&self, ranges: &[Range<'_>]) -> Result<Vec<Bytes>> {
        try_join_all(ranges.iter().map(|range| async move {
            self.read(range).await.with_context(|| format!("cannot read {:?}", range.object.name()))
        }))
        .await
    }
}
