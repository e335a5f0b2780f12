//! What errors call each setting. A bucket is set up by a Dataset's fields, by variables or by the archive's options,
//! and the advice must name what this user can change.

/// The names of a bucket's settings, and the advice that depends on them.
pub struct Wording {
    pub(super) url: &'static str,
    pub(super) endpoint: &'static str,
    pub(super) region: &'static str,
    pub(super) path_style: &'static str,
    pub(super) ca_bundle: &'static str,
    pub(super) sts_endpoint: &'static str,
    /// A request with no keys was refused.
    pub(super) no_keys: &'static str,
    pub(super) wrong_keys: &'static str,
    /// A Secret was named, and lacks the keys.
    pub(super) no_secret: &'static str,
    pub(super) wrong_role: &'static str,
    /// The object is in a storage class such as Glacier.
    pub(super) cold_object: &'static str,
}

pub const DATASET: Wording = Wording {
    url: "spec.source.s3.url",
    endpoint: "spec.source.s3.endpoint",
    region: "spec.source.s3.region",
    path_style: "spec.source.s3.pathStyle",
    ca_bundle: "spec.source.s3.caBundle",
    sts_endpoint: "spec.source.s3.stsEndpoint",
    no_keys: "give AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (spec.source.s3.secretName), or set \
              spec.source.s3.serviceAccountName",
    wrong_keys: "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (spec.source.s3.secretName) or the role, \
                 and their rights",
    no_secret: "spec.source.s3.secretName must name a Secret of this namespace that has AWS_ACCESS_KEY_ID \
                and AWS_SECRET_ACCESS_KEY",
    wrong_role: "check serviceAccountName, roleArn and stsEndpoint in spec.source.s3, and the role's trust \
                 policy",
    cold_object: "restore the object from its archive, or leave it out with spec.exclude",
};

pub(super) const EXPORT: Wording = Wording {
    url: "the URL",
    endpoint: "AWS_ENDPOINT_URL",
    region: "AWS_REGION",
    path_style: "that its name can be part of a host's",
    ca_bundle: "AWS_CA_BUNDLE",
    sts_endpoint: "AWS_ENDPOINT_URL_STS",
    no_keys: "give AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    wrong_keys: "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or the role, and their rights",
    no_secret: "the Secret must exist, and have AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    wrong_role: "check AWS_ROLE_ARN, AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ENDPOINT_URL_STS, and the role's \
                 trust policy",
    cold_object: "restore the object from its archive",
};

pub(super) const BACKUP: Wording = Wording {
    endpoint: "AWS_ENDPOINT_URL, or in Kubernetes spec.bucket.endpoint",
    region: "AWS_REGION, or in Kubernetes spec.bucket.region",
    ca_bundle: "AWS_CA_BUNDLE, or in Kubernetes the Secret's ca.crt",
    ..EXPORT
};

pub(super) const ARCHIVE: Wording = Wording {
    url: "the archive's url",
    endpoint: "the archive's endpoint",
    region: "the archive's region",
    ca_bundle: "ca.crt",
    no_secret: "the archive's Secret must exist, and have AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    ..EXPORT
};
