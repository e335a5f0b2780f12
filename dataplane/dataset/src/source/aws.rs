//! Credentials for S3: keys, a web identity, or none. There is no chain that could end at a node's identity.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use reqwest::{Url, header::CONTENT_TYPE};
use rusty_s3::Credentials;
use tokio::sync::Mutex;

use super::{
    Secrets,
    web::{MAX_DOCUMENT_BYTES, Web, element},
};

/// Less than the shortest session that STS grants.
const RENEW_AFTER: Duration = Duration::from_secs(600);

pub struct WebIdentity {
    pub role_arn: String,
    pub token_file: PathBuf,
    pub sts_endpoint: Option<String>,
}

/// `None` is anonymous.
pub type Keys = Arc<Option<Credentials>>;

pub struct Provider {
    secrets: Secrets,
    identity: Option<(WebIdentity, Url)>,
    current: Mutex<Option<(Keys, Instant)>>,
}

impl Provider {
    /// `identity` comes with where to exchange it, and is used if `secrets` has no keys.
    pub fn new(secrets: Secrets, identity: Option<(WebIdentity, Url)>) -> Self {
        Self { secrets, identity, current: Mutex::default() }
    }

    /// The keys to use. They are looked up again if they are old, or are the ones that were `refused`.
    pub async fn keys(&self, web: &Web, refused: Option<&Keys>) -> Result<Keys> {
        let mut current = self.current.lock().await;
        match &*current {
            Some((keys, at))
                if at.elapsed() < RENEW_AFTER && !refused.is_some_and(|old| Arc::ptr_eq(old, keys)) =>
            {
                Ok(keys.clone())
            }
            _ => Ok(current.insert((Arc::new(self.look_up(web).await?), Instant::now())).0.clone()),
        }
    }

    async fn look_up(&self, web: &Web) -> Result<Option<Credentials>> {
        let found = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
            .map(|name| self.secrets.get(name));
        Ok(match (found, &self.identity) {
            ([Some(key), Some(secret), Some(token)], _) => {
                Some(Credentials::new_with_token(key, secret, token))
            }
            ([Some(key), Some(secret), None], _) => Some(Credentials::new(key, secret)),
            _ if self.secrets.is_named() => {
                bail!(
                    "spec.source.s3.secretName must name a Secret of this namespace that has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                )
            }
            ([None, None, _], Some((identity, sts))) => Some(assume_role(web, identity, sts).await?),
            ([None, None, _], None) => None,
            _ => bail!("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither"),
        })
    }
}

async fn assume_role(
    web: &Web,
    WebIdentity { role_arn, token_file, .. }: &WebIdentity,
    sts: &Url,
) -> Result<Credentials> {
    const ADVICE: &str =
        "check serviceAccountName, roleArn and stsEndpoint in spec.source.s3, and the role's trust policy";
    let token = std::fs::read_to_string(token_file)
        .with_context(|| format!("cannot read the token {}", token_file.display()))?;
    let mut form = sts.clone();
    form.query_pairs_mut().clear().extend_pairs([
        ("Action", "AssumeRoleWithWebIdentity"),
        ("Version", "2011-06-15"),
        ("RoleArn", role_arn),
        ("RoleSessionName", "millrace-import"),
        ("WebIdentityToken", token.trim()),
    ]);
    let form = form.query().unwrap_or_default();
    let sent = web.send(MAX_DOCUMENT_BYTES, |client| {
        client
            .post(sts.clone())
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(form.to_owned())
    });
    let answer = sent.await.with_context(|| format!("cannot assume the role ({ADVICE})"))?;
    match ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(|name| element(&answer.body, name)) {
        [Some(key), Some(secret), Some(token)] => Ok(Credentials::new_with_token(key, secret, token)),
        _ => bail!(
            "STS answered {} {:.64}: {ADVICE}",
            answer.status,
            element(&answer.body, "Code").unwrap_or_default()
        ),
    }
}
