//! A length of time in a manifest.

use std::{borrow::Cow, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

const SHORTEST: Duration = Duration::from_secs(10);
const LONGEST: Duration = Duration::from_hours(876_000);
const RULE: &str =
    "must be a duration of at least 10s and at most 100 years, such as 30m or 24h; there is no unit for days";

/// A Kubernetes duration. It is parsed where it is used, so that one bad object cannot fail a whole list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Interval(pub String);

impl Interval {
    /// Reads a Kubernetes duration, however short.
    pub fn parse(text: &str) -> Option<Duration> {
        // The parser panics on a number that overflows.
        let is_huge = text
            .split(|letter: char| !letter.is_ascii_digit() && letter != '.')
            .any(|number| number.parse().is_ok_and(|number: f64| number > 1e13));
        if is_huge {
            return None;
        }
        let parsed: kube::core::Duration = text.parse().ok()?;
        Some(Duration::from(parsed)).filter(|duration| !parsed.is_negative() && *duration <= LONGEST)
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
