//! Exports to servers that misbehave.

use std::fs;

use axum::response::Response;
use millrace_dataset::export::{Exported, export};
use millrace_objectstore::{
    Secrets,
    s3::{Settings, Uploader},
};
use tokio_util::sync::CancellationToken;

use crate::{
    origin::{Asked, Origin, reply, s3_settings},
    trees::{Files, files, write_tree},
};

const LARGE: usize = 17 << 20;

async fn export_with(settings: Settings, files: &Files) -> Exported {
    let folder = tempfile::tempdir().unwrap();
    write_tree(folder.path(), files);
    let bucket = Uploader::new(settings).unwrap();
    export(folder.path().to_str().unwrap(), &bucket, &CancellationToken::new()).await.unwrap()
}

async fn export_to(origin: &Origin, files: &Files) -> Exported {
    export_with(s3_settings(origin), files).await
}

async fn server(answer: impl FnMut(&Asked) -> Response + Send + 'static) -> Origin {
    millrace_transport::keys::install_crypto();
    Origin::new(answer).await
}

/// A server that agrees to everything and keeps nothing.
fn forgetful(asked: &Asked) -> Response {
    match asked.method.as_str() {
        "HEAD" => reply(404, &[], ""),
        "POST" if asked.query.contains_key("uploads") => {
            reply(200, &[], "<Result><UploadId>new</UploadId></Result>")
        }
        "POST" => reply(200, &[], "  "),
        _ => reply(200, &[("etag", "\"e\"")], "<ListBucketResult></ListBucketResult>"),
    }
}

fn aborted(origin: &Origin) -> Vec<String> {
    let log = origin.log.lock();
    log.iter()
        .filter(|asked| asked.method == "DELETE")
        .map(|asked| format!("{} {}", asked.path, asked.query["uploadId"]))
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_200_that_made_no_object_is_a_failure_and_leaves_no_parts() {
    let origin = server(forgetful).await;
    let exported = export_to(&origin, &files(&[("large", &vec![1; LARGE]), ("small", b"1")])).await;
    let failures = format!("{:?}", exported.failures);
    assert_eq!((exported.files, exported.failures.len()), (0, 2), "{failures}");
    assert!(
        failures.contains("did not make the object") && failures.contains("does not have it"),
        "{failures}"
    );
    assert_eq!(aborted(&origin), ["/b/m/large new"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_completion_that_fails_after_its_status_is_repeated_and_keys_need_not_read() {
    let mut completions = 0;
    let origin = server(move |asked| match asked.method.as_str() {
        "HEAD" => reply(403, &[], ""),
        "POST" if asked.query.contains_key("uploadId") => {
            completions += 1;
            reply(
                200,
                &[],
                if completions == 1 {
                    "<Error><Code>InternalError</Code></Error>"
                } else {
                    "<Result><ETag>&quot;whole&quot;</ETag></Result>"
                },
            )
        }
        "GET" if completions > 1 => {
            let item = format!("<Key>m/large</Key><Size>{LARGE}</Size><ETag>\"whole\"</ETag>");
            reply(200, &[], format!("<ListBucketResult><Contents>{item}</Contents></ListBucketResult>"))
        }
        _ => forgetful(asked),
    })
    .await;
    let exported = export_to(&origin, &files(&[("large", &vec![1; LARGE])])).await;
    assert_eq!(exported.files, 1, "{:?}", exported.failures);
    assert!(aborted(&origin).is_empty());
}

/// MinIO cannot list the uploads beneath a prefix, nor be made to wait an hour.
#[tokio::test(flavor = "multi_thread")]
async fn earlier_exports_parts_are_aborted_and_other_uploads_are_left_alone() {
    const MARKED: u64 = (16 << 20) + (52 << 10);
    // Each upload's id, key, part size and time.
    const UPLOADS: [(&str, &str, u64, &str); 4] = [
        ("same-key", "m%2Fa+b", 8 << 20, "2100"),
        ("of-a-removed-file", "m%2Fgone", MARKED, "2020"),
        ("of-a-running-export", "m%2Fbusy", MARKED, "2100"),
        ("of-another-program", "m%2Fother", 16 << 20, "2020"),
    ];
    let mut gone = Vec::new();
    let origin = server(move |asked| {
        let position = |field: &str| UPLOADS.iter().position(|upload| Some(upload.0) == asked.query.get(field).map(|id| &**id));
        match (asked.method.as_str(), position("uploadId")) {
            ("DELETE", Some(number)) => {
                gone.push(number);
                reply(204, &[], "")
            }
            ("GET", Some(number)) if gone.contains(&number) => reply(404, &[], "<Code>NoSuchUpload</Code>"),
            ("GET", Some(number)) => {
                let (.., size, year) = UPLOADS[number];
                reply(200, &[], format!("<Part><Size>{size}</Size><LastModified>{year}-01-01T00:00:00Z</LastModified></Part>"))
            }
            ("GET", None) if asked.query.contains_key("uploads") => {
                let number = position("upload-id-marker").map_or(0, |last| last + 1);
                let (id, key, ..) = UPLOADS[number];
                let page = format!(
                    "<EncodingType>url</EncodingType><IsTruncated>{}</IsTruncated><NextKeyMarker>{key}</NextKeyMarker>\
                     <NextUploadIdMarker>{id}</NextUploadIdMarker><Upload><Key>{key}</Key><UploadId>{id}</UploadId></Upload>",
                    number + 1 < UPLOADS.len()
                );
                reply(200, &[], page)
            }
            _ => forgetful(asked),
        }
    })
    .await;
    export_to(&origin, &files(&[("a b", b"1")])).await;
    assert_eq!(aborted(&origin), ["/b/m/a b same-key", "/b/m/gone of-a-removed-file"]);
}

/// Answers as a bucket that has kept each one-byte object that was put.
fn keeping_bytes() -> impl FnMut(&Asked) -> Response {
    let mut stored = Vec::new();
    move |asked| match asked.method.as_str() {
        "PUT" => {
            stored.push(asked.path.clone());
            forgetful(asked)
        }
        "HEAD" if stored.contains(&asked.path) => reply(200, &[("etag", "\"e\"")], "1"),
        _ => forgetful(asked),
    }
}

/// MinIO refuses such keys, and AWS takes them.
#[tokio::test(flavor = "multi_thread")]
async fn odd_names_and_prefixes_are_sent_as_they_are_with_a_checksum_and_no_credentials() {
    let origin = server(keeping_bytes()).await;
    let names = ["#x?y", "%2e%2e/100%25", "Icon\r", "[a b+c]\\~", "数据"];
    let files = names.into_iter().map(|name| (name.into(), b"1".into())).collect();
    let exported = export_with(Settings { url: "s3://b/m//n".into(), ..s3_settings(&origin) }, &files).await;
    assert_eq!(exported.files, 5, "{:?}", exported.failures);

    let log = origin.log.lock();
    let mut sent: Vec<_> = log.iter().filter(|asked| asked.method == "PUT").collect();
    sent.sort_by_key(|asked| &asked.path);
    assert!(sent.iter().map(|asked| asked.path.clone()).eq(names.map(|name| format!("/b/m//n/{name}"))));
    assert!(sent.iter().all(|asked| asked.headers["content-md5"] == "xMpCOKC5I4INzFCab3WEmw=="));
    assert!(log.iter().all(|asked| asked.key_id().is_none()));
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_that_expire_during_an_export_are_renewed() {
    let secret = tempfile::tempdir().unwrap();
    write_tree(secret.path(), &files(&[("AWS_ACCESS_KEY_ID", b"old"), ("AWS_SECRET_ACCESS_KEY", b"s")]));
    let key_file = secret.path().join("AWS_ACCESS_KEY_ID");
    let mut bucket = keeping_bytes();
    let origin = server(move |asked| {
        if asked.method == "PUT" && asked.key_id() != Some("new") {
            fs::write(&key_file, "new").unwrap();
            return reply(400, &[], "<Code>ExpiredToken</Code>");
        }
        bucket(asked)
    })
    .await;
    let settings = Settings { secrets: Secrets::Folder(secret.path().into()), ..s3_settings(&origin) };
    let exported = export_with(settings, &files(&[("f", b"1")])).await;
    assert_eq!(exported.files, 1, "{:?}", exported.failures);
}
