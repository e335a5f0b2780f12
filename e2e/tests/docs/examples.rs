//! The pages' examples, as far as they can be checked with no cluster. The `kubernetes` suite also gives each YAML
//! example to a real API server.

use millrace_e2e::manual::pages;
use serde_json::Value;

use crate::reference::schemas;

/// The path of the first field of `value` that `schema` does not have.
fn unknown_field(value: &Value, schema: &Value) -> Option<String> {
    match value {
        Value::Array(items) => items.iter().find_map(|item| unknown_field(item, &schema["items"])),
        Value::Object(fields) => {
            // A schema with no properties is that of a map, whose keys are free.
            let properties = schema["properties"].as_object()?;
            fields.iter().find_map(|(name, field)| match properties.get(name) {
                Some(schema) => unknown_field(field, schema).map(|rest| format!("{name}.{rest}")),
                None => Some(name.clone()),
            })
        }
        _ => None,
    }
}

#[test]
fn every_yaml_example_is_chart_values_or_a_whole_object_with_known_fields() {
    let schemas = schemas();
    for page in pages() {
        let path = page.path.display();
        for example in page.examples("yaml") {
            let objects: Vec<Value> =
                serde_saphyr::from_multiple(example).unwrap_or_else(|error| panic!("{path}: {error}"));
            if example.starts_with("# values.yaml") {
                continue;
            }
            for object in objects {
                let identity = [&object["apiVersion"], &object["kind"], &object["metadata"]["name"]];
                assert!(identity.into_iter().all(Value::is_string), "{path}: not an object:\n{example}");
                if let Some((_, schema)) = schemas.iter().find(|(kind, _)| object["kind"] == *kind) {
                    assert_eq!(unknown_field(&object["spec"], &schema["properties"]["spec"]), None, "{path}");
                }
            }
        }
    }
}
