//! The manual's reference pages, made from the CRDs, the chart's values and the declarations of metrics.

use std::{collections::BTreeMap, fs};

use millrace_e2e::shell::{read_file, repository};
use serde_json::Value;

fn cell(text: &str) -> String {
    text.replace('\n', " ").replace('|', "\\|").replace('*', "\\*")
}

fn fields(schema: &Value, path: &str, page: &mut String) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}{name}");
        let items = &field["items"];
        let mut kind = field["type"]
            .as_str()
            .unwrap_or("quantity")
            .replace("array", &format!("list of {}s", items["type"].as_str().unwrap_or_default()));
        if let Some(choices) = field["enum"].as_array() {
            kind = choices
                .iter()
                .filter(|choice| !choice.is_null())
                .map(|choice| format!("`{}`", choice.to_string().trim_matches('"')))
                .collect::<Vec<_>>()
                .join(", ");
        }
        let is_required =
            schema["required"].as_array().is_some_and(|all| all.contains(&name.as_str().into()))
                && path.starts_with("spec.");
        let default = match &field["default"] {
            _ if is_required => "required".into(),
            Value::Null | Value::Object(_) | Value::Array(_) => String::new(),
            plain => format!("`{}`", plain.to_string().trim_matches('"')),
        };
        *page += &format!(
            "| `{path}` | {kind} | {default} | {} |\n",
            cell(field["description"].as_str().unwrap_or_default())
        );
        // These are Kubernetes's own.
        if !["tolerations", "conditions", "env", "resources"].contains(&&**name) {
            fields(field, &format!("{path}."), page);
            fields(items, &format!("{path}[]."), page);
        }
    }
}

/// Each custom resource's kind and OpenAPI schema, in the chart's order.
pub fn schemas() -> Vec<(String, Value)> {
    let definitions: Vec<Value> =
        serde_saphyr::from_multiple(&read_file("charts/millrace/crds/millrace.yaml")).unwrap();
    let mut schemas = Vec::new();
    for definition in definitions {
        let spec = &definition["spec"];
        let kind = spec["names"]["kind"].as_str().unwrap().to_owned();
        schemas.push((kind, spec["versions"][0]["schema"]["openAPIV3Schema"].clone()));
    }
    schemas
}

fn resources() -> String {
    let mut page = "# Resources\n\nGenerated from the CRDs by `make docs`. All are in `storage.millrace.dev/v1alpha1`.\n".to_owned();
    for (kind, schema) in schemas() {
        let about = schema["description"].as_str().unwrap();
        page +=
            &format!("\n## {kind}\n\n{about}\n\n| Field | Type | Default | Meaning |\n|---|---|---|---|\n");
        fields(&schema, "", &mut page);
    }
    page
}

fn values() -> String {
    let mut page = "# Chart values\n\nGenerated from `values.yaml` by `make docs`.\n\n| Value | Default | Meaning |\n|---|---|---|\n".to_owned();
    let text = read_file("charts/millrace/values.yaml");
    let mut path = Vec::new();
    let mut comment = None;
    for line in text.lines().filter(|line| !line.is_empty()) {
        if let Some(about) = line.trim().strip_prefix("# ") {
            comment = Some(about);
            continue;
        }
        let (key, default) = line.split_once(':').unwrap();
        path.truncate((key.len() - key.trim().len()) / 2);
        path.push(key.trim());
        if !default.is_empty() {
            page += &format!(
                "| `{}` | `{}` | {} |\n",
                path.join("."),
                default.trim(),
                cell(comment.take().expect("each value needs a comment"))
            );
        }
    }
    page
}

/// By the name of the series: its type, labels and meaning.
pub fn declared_metrics() -> BTreeMap<String, String> {
    let mut metrics =
        BTreeMap::from([("millrace_build_info".into(), "info | `version` | The running build".into())]);
    let files = ["cli", "csi-driver", "dataplane", "operator"]
        .into_iter()
        .flat_map(|folder| walkdir::WalkDir::new(repository().join(folder)));
    for file in
        files.flatten().filter(|file| file.path().extension().is_some_and(|extension| extension == "rs"))
    {
        let source = fs::read_to_string(file.path()).unwrap();
        for (call, kind) in [
            ("Counter::new(", "counter"),
            ("Total::new(", "counter"),
            ("Gauge::new(", "gauge"),
            ("Histogram::seconds(", "histogram"),
            ("Histogram::bytes(", "histogram"),
        ] {
            for declaration in source.split(call).skip(1) {
                let words: Vec<&str> =
                    declaration.split_once(");\n").unwrap().0.split('"').skip(1).step_by(2).collect();
                let labels: Vec<String> = words[2..].iter().map(|label| format!("`{label}`")).collect();
                let name = format!("millrace_{}{}", words[0], if kind == "counter" { "_total" } else { "" });
                assert!(
                    metrics
                        .insert(name, format!("{kind} | {} | {}", labels.join(", "), cell(words[1])))
                        .is_none(),
                    "{} is declared twice",
                    words[0]
                );
            }
        }
    }
    metrics
}

fn metrics() -> String {
    let rows: String =
        declared_metrics().iter().map(|(name, row)| format!("| `{name}` | {row} |\n")).collect();
    format!(
        "# Metrics\n\nGenerated from the source by `make docs`. [Monitoring](../tasks/monitoring.md#metrics) says which process has which, and what labels they add.\n\n\
         | Name | Type | Labels | Meaning |\n|---|---|---|---|\n{rows}"
    )
}

#[test]
fn the_references_are_current() {
    for (name, page) in [("resources", resources()), ("values", values()), ("metrics", metrics())] {
        let path = format!("docs/reference/{name}.md");
        if std::env::var_os("WRITE_DOCS").is_some() {
            fs::write(repository().join(&path), &page).unwrap();
        }
        assert!(read_file(&path) == page, "{path} is stale: run make docs");
    }
}
