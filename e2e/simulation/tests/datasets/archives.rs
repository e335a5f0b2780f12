//! The archive, on servers that answer in unusual but lawful ways.

use std::{convert::Infallible, io};

use axum::body::{Body, Bytes};
use millrace_core::archive::ArchiveStore;
use millrace_objectstore::s3::S3Archive;

use crate::origin::{Origin, reply, s3_settings};

fn archive_at(origin: &Origin) -> S3Archive {
    millrace_transport::keys::install_crypto();
    S3Archive::new(s3_settings(origin)).unwrap()
}

#[tokio::test]
async fn a_range_may_come_in_chunks_or_as_the_start_of_a_whole_answer_but_never_from_elsewhere() {
    let origin = Origin::new(|asked| {
        if asked.path.ends_with("chunked") {
            let chunks = futures::stream::iter(["23", "45"].map(Ok::<_, Infallible>));
            reply(206, &[("content-range", "bytes 2-5/10")], Body::from_stream(chunks))
        } else if asked.path.ends_with("shifted") {
            reply(206, &[("content-range", "bytes 3-6/10")], "3456")
        } else {
            reply(200, &[], "0123456789")
        }
    })
    .await;
    let archive = archive_at(&origin);
    assert_eq!(archive.get("chunked", 2, 4).await.unwrap(), "2345");
    assert_eq!(archive.get("whole", 0, 4).await.unwrap(), "0123");
    for key in ["whole", "shifted"] {
        // `NotFound` would say that the object is lost.
        assert_ne!(archive.get(key, 2, 4).await.unwrap_err().kind(), io::ErrorKind::NotFound, "{key}");
    }
}

#[tokio::test]
async fn a_key_keeps_its_empty_segments_and_a_server_need_not_give_an_etag() {
    let origin = Origin::new(|_| reply(200, &[], "")).await;
    archive_at(&origin).put("a//b", Bytes::from("x")).await.unwrap();
    assert_eq!(origin.log.lock()[0].path, "/b/m/millrace-v1/a//b");
}
