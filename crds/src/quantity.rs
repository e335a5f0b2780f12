//! A size in a manifest.

use std::{borrow::Cow, fmt};

use k8s_openapi::apimachinery::pkg::api::resource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A Kubernetes quantity or a size such as `500GB`, whose schema refuses what is not one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Quantity(resource::Quantity);

impl Quantity {
    /// The error lacks only its subject.
    pub fn bytes(&self) -> Result<u64, String> {
        millrace_core::size::parse(&self.0.0).map_err(|error| error.to_string())
    }

    /// The schema without its rule, which the API server finds too costly for each item of a long list.
    pub(crate) fn schema_in_list(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = Self::json_schema(generator);
        schema.remove("x-kubernetes-validations");
        schema
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.0)
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        // Only a rule can have a message. The API server finds one too costly if it has the pattern, or `==`.
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 0,
            "pattern": r"^[0-9]{1,19}(\.[0-9]{1,9})?( ?([KMGTP]iB?|[kMGTP]B?|K?B)|[eE]1?[0-9])?$",
            "x-kubernetes-validations": [{
                "rule": "type(self) in [int] || self.endsWith('B') || isQuantity(self)",
                "message": "write a size as a number and a unit of bytes, such as 500Gi, 500GB or 3.84T",
            }],
        })
    }
}
