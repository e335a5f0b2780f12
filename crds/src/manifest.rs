//! Reading Datasets from a file, as `kubectl apply` would take it.

use serde::Deserialize;
use serde_json::Value;

use crate::{API_VERSION, dataset::DatasetSpec, source::Source};

pub const MAX_MANIFEST_BYTES: u64 = 16 << 20;

const SOURCES: &str = "s3, huggingFace, http or directory";

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

#[derive(Debug, PartialEq)]
pub struct NamedDataset {
    pub namespace: String,
    pub name: String,
    pub spec: DatasetSpec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    api_version: String,
    #[serde(rename = "kind")]
    _kind: Value,
    metadata: k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta,
    spec: DatasetSpec,
    #[serde(default, rename = "status")]
    _status: Value,
}

/// UTF-8, or UTF-16 with a byte order mark, which is what PowerShell's `>` writes.
fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    }
}

/// Kubernetes reads a null as an absent field, and a number such as 1e6 as an integer.
fn normalize(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        for field in fields.values_mut() {
            normalize(field);
        }
    } else if let Value::Array(items) = value {
        for item in items {
            normalize(item);
        }
    } else if let Some(whole) = value.as_f64().filter(|number| value.is_f64() && number.fract() == 0.0) {
        *value = (whole as i64).into();
    }
}

/// The objects in a document: the items of a list, or else the document itself.
fn items(document: Value) -> Vec<Value> {
    let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    match document["items"].as_array() {
        Some(items) if is_list => items.clone(),
        _ => vec![document],
    }
}

/// The Datasets among a manifest's documents, in order. Other kinds are passed over.
pub fn datasets(bytes: &[u8]) -> Result<Vec<NamedDataset>, Error> {
    let text = decode(bytes).ok_or_else(|| Error("it is not text: save it as UTF-8".into()))?;
    let documents: Vec<Value> = match serde_json::Deserializer::from_str(&text).into_iter().collect() {
        Ok(documents) => documents,
        Err(_) => serde_saphyr::from_multiple(&text)
            .map_err(|error| Error(format!("it is not valid YAML: {error}")))?,
    };
    let mut found: Vec<NamedDataset> = Vec::new();
    for (number, document) in (1..).zip(documents) {
        for mut item in items(document) {
            normalize(&mut item);
            let dataset = parse(item).map_err(|reason| Error(format!("document {number}: {reason}")))?;
            let Some(dataset) = dataset else { continue };
            let name = &dataset.name;
            if found.iter().any(|other| other.namespace == dataset.namespace && other.name == *name) {
                return Err(Error(format!("document {number}: there is already a Dataset named {name}")));
            }
            found.push(dataset);
        }
    }
    if found.is_empty() {
        return Err(Error(format!(
            "it has no document with `apiVersion: {API_VERSION}` and `kind: Dataset`"
        )));
    }
    Ok(found)
}

/// Checks what the API server would, and refuses the sources that only a Kubernetes cluster can read.
fn check(spec: &DatasetSpec) -> Result<(), String> {
    let Source { s3, hugging_face, http, pvc, dataset, directory } = &spec.source;
    if pvc.is_some() || dataset.is_some() {
        return Err(format!(
            "spec.source.pvc and spec.source.dataset need Kubernetes; here a source is {SOURCES}"
        ));
    }
    if !spec.locks.is_empty() {
        return Err("spec.locks needs Kubernetes: a local pool is a folder that its user can remove".into());
    }
    let given = [s3.is_some(), hugging_face.is_some(), http.is_some(), directory.is_some()];
    if given.into_iter().filter(|is_given| *is_given).count() != 1 {
        return Err(format!("spec.source must have exactly one of {SOURCES}"));
    }
    let is_digest = |text: &String| {
        (6..=64).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    if !spec.revision.iter().all(is_digest) {
        return Err("spec.revision must be the first 6 or more digits of a revision".into());
    }
    spec.history()?;
    spec.refresh_interval()?;
    spec.bytes_per_second()?;
    Ok(())
}

fn is_known(kind: &str) -> bool {
    crate::definitions().iter().any(|definition| definition.spec.names.kind == kind)
}

fn parse(item: Value) -> Result<Option<NamedDataset>, String> {
    let api_version = item["apiVersion"].as_str();
    let ours = api_version.is_none_or(|version| version.contains("millrace"));
    match item["kind"].as_str() {
        _ if item.is_null() => return Ok(None),
        None => return Err("it has no kind".into()),
        Some("Dataset") if ours => {}
        Some(kind) if api_version == Some(API_VERSION) && !is_known(kind) => {
            return Err(format!("the kind {kind:?} is unknown; write Dataset"));
        }
        Some(_) => return Ok(None),
    }
    let mut unknown = Vec::new();
    let mut note = |path: serde_ignored::Path| unknown.push(path.to_string().replace(".?", ""));
    let parsed =
        serde_path_to_error::deserialize::<_, Document>(serde_ignored::Deserializer::new(item, &mut note));
    // A misspelt field often leaves a required one missing, and is the better thing to report.
    if let Some(field) =
        unknown.iter().find(|field| field.starts_with("spec.source.") && field.matches('.').count() == 2)
    {
        return Err(format!("unknown field {field}; a source is {SOURCES}"));
    }
    if !unknown.is_empty() {
        return Err(format!("unknown field {}", unknown.join(", ")));
    }
    let Document { api_version, metadata, spec, .. } = parsed.map_err(|error| error.to_string())?;
    if api_version != API_VERSION {
        return Err(format!("apiVersion must be {API_VERSION}"));
    }
    check(&spec)?;
    let valid = |name: &String| {
        (1..=253).contains(&name.len())
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
    };
    let name = metadata
        .name
        .filter(valid)
        .ok_or("metadata.name must be 1 to 253 lower-case letters, digits, dashes and dots")?;
    Ok(Some(NamedDataset { namespace: metadata.namespace.unwrap_or_else(|| "default".into()), name, spec }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "apiVersion: storage.millrace.dev/v1alpha1\nkind: Dataset\nmetadata:\n  name: \
                         a\nspec:\n  source:\n    s3: {url: \"s3://b/c\"}\n";

    #[test]
    fn every_way_of_saving_it_reads_the_same() {
        let expected = datasets(PLAIN.as_bytes()).unwrap();
        let json = r#"{"apiVersion": "storage.millrace.dev/v1alpha1", "kind": "Dataset", "metadata": {"name": "a"}, "spec": {"source": {"s3": {"url": "s3://b/c"}}}}"#;
        let variants = [
            format!("\u{feff}{}", PLAIN.replace('\n', "\r\n")).into_bytes(),
            format!("# note\n---\napiVersion: v1\nkind: Secret\n---\n---\n{PLAIN}  include:\n---\n# end\n")
                .into_bytes(),
            format!("\u{feff}{PLAIN}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            json.replace(", ", ",\n\t").into_bytes(),
            format!(r#"{{"apiVersion": "v1", "kind": "List", "items": [{json}]}}"#).into_bytes(),
        ];
        for variant in variants {
            assert_eq!(datasets(&variant).unwrap(), expected);
        }
    }

    #[test]
    fn mistakes_are_named() {
        let cases = [
            (PLAIN.replace("url", "uri"), "unknown field spec.source.s3.uri"),
            (PLAIN.replace("s3:", "gcs:"), "a source is s3, huggingFace"),
            (format!("{PLAIN}  refresh: {{interval: 1d}}\n"), "spec.refresh.interval"),
            (format!("{PLAIN}  warm: {{bandwidth: 100Mb}}\n"), "spec.warm.bandwidth"),
            (format!("{PLAIN}  warm: {{bandwidth: 100m}}\n"), "spec.warm.bandwidth"),
            (format!("{PLAIN}  warm: {{bandwith: 1Gi}}\n"), "unknown field spec.warm.bandwith"),
            (format!("{PLAIN}  revision: main\n"), "spec.revision"),
            (format!("{PLAIN}  include: '*.tar'\n"), "spec.include"),
            (format!("{PLAIN}    directory: {{path: /x}}\n"), "exactly one"),
            (format!("{PLAIN}---\n{PLAIN}"), "document 2: there is already"),
            (PLAIN.replace("v1alpha1", "v1"), "apiVersion must be"),
            (PLAIN.replace("Dataset", "DataSet"), "DataSet"),
            (PLAIN.replace("name: a", "name: ../a"), "metadata.name"),
            (String::new(), "no document"),
            ("a: [".into(), "not valid YAML"),
        ];
        for (text, expected) in cases {
            let error = datasets(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn quantities_and_durations_are_those_of_kubernetes() {
        for (bandwidth, bytes) in
            [("1.5Ki", 1536), ("2 MB", 2_000_000), ("4096", 4096), ("\"1e6\"", 1_000_000), ("1e6", 1_000_000)]
        {
            let text =
                format!("{PLAIN}  warm: {{bandwidth: {bandwidth}}}\n  refresh: {{interval: 1h0.5m}}\n");
            let spec = datasets(text.as_bytes()).unwrap().remove(0).spec;
            assert_eq!(
                (spec.bytes_per_second(), spec.refresh_interval().unwrap().unwrap().as_secs()),
                (Ok(Some(bytes)), 3630)
            );
        }
    }
}
