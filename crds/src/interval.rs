//! A length of time in a manifest.

use std::{borrow::Cow, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

const SHORTEST: Duration = Duration::from_secs(10);
const RULE: &str = "must be a duration of at least 10s, such as 30m or 24h; there is no unit for days";

/// A Kubernetes duration. It is parsed where it is used, so that one bad object cannot fail a whole list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Interval(pub String);

impl Interval {
    /// Reads a Kubernetes duration, however short.
    pub fn parse(text: &str) -> Option<Duration> {
        text.parse::<kube::core::Duration>().ok().filter(|parsed| !parsed.is_negative()).map(Duration::from)
    }

    /// The error lacks only its subject.
    pub fn duration(&self) -> Result<Duration, String> {
        Self::parse(&self.0)
            .filter(|duration| *duration >= SHORTEST)
            .ok_or_else(|| format!("{:?} {RULE}", self.0))
    }
}

impl JsonSchema for Interval {
    fn schema_name() -> Cow<'static, str> {
        "Interval".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let rule =
            r"self.matches('^([0-9]*[.]?[0-9]+(h|m|s|ms|us|ns))+$') && duration(self) >= duration('10s')";
        json_schema!({"type": "string", "maxLength": 32, "x-kubernetes-validations": [{"rule": rule, "message": RULE}]})
    }
}
