//! Damaged and oversized input, for every decoder and both ports.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use millrace_core::{
    blob::Blob,
    checksum::{Checksums, crc32c},
    ids::{InodeId, SessionId, TargetId, WriterId},
    pool_map::PoolMap,
    record,
};
use millrace_dataset::manifest::{Kind, Object, Page, Piece};
use millrace_protocol::{
    error::Error as MetadataError,
    inode::Attr,
    metadata::{
        Bundle, Call, Changes, Commit, Lock, LockMode, Member, MemberSource, Mutation, NewInode, Opened,
        Query, Reply, Request, Response, Tenure, Ticket, Written,
    },
    picture::Picture,
    target,
    volume::Volume,
};
use millrace_simulation::{
    bed::{Bed, CELL_BYTES},
    helpers::random_bytes,
};
use millrace_target::folder::Folder;
use millrace_transport::{
    Transport,
    admission::RouteId,
    credential::{ClusterKey, Credential, Permissions},
    tcp::Tcp,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

thread_local!(static ALLOCATED_BYTES: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it only passes each call on.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Changes a record and gives it a right checksum, as a buggy or hostile peer would.
fn forge(rng: &mut Rng, record: &[u8]) -> Vec<u8> {
    let mut bytes = record[..record.len() - 4].to_vec();
    for _ in 0..rng.u8(1..3) {
        let at = rng.usize(1..=bytes.len());
        let small = rng.u8(..4);
        let end = (at + 1).min(bytes.len());
        let replacement = match rng.u8(..7) {
            0 => vec![rng.u8(..)],
            1 => vec![small],
            // The largest numbers; then strings, arrays and maps that claim 4 GiB; then deep nesting.
            2 => [&[0xcf][..], &(u64::MAX >> small).to_be_bytes()].concat(),
            3 => vec![0xce, 0xff, 0xff, 0xff, 0xff - small],
            4 => vec![[0xc6, 0xdb, 0xdd, 0xdf][usize::from(small)], 0xff, 0xff, 0xff, 0xff],
            5 => vec![0x91; 5000],
            _ => Vec::new(),
        };
        bytes.splice(at..end, replacement);
    }
    bytes.extend(crc32c(&bytes).to_le_bytes());
    bytes
}

fn torment(good: &[u8], decode: impl Fn(&[u8]) -> std::result::Result<(), String>) {
    decode(good).unwrap();
    let mut rng = Rng::with_seed(good.len() as u64);
    let mut refused = 0;
    for _ in 0..1500 {
        let mut flipped = good.to_vec();
        let forged = forge(&mut rng, good);
        flipped[rng.usize(..good.len())] ^= rng.u8(1..);
        assert!(decode(&flipped).is_err() && decode(&good[..rng.usize(..good.len())]).is_err());
        let before = ALLOCATED_BYTES.get();
        refused += usize::from(decode(&forged).is_err_and(|error| !error.is_empty()));
        assert!(ALLOCATED_BYTES.get().wrapping_sub(before) < 4 << 20, "{}", forged.escape_ascii());
    }
    assert!(refused > 0);
}

fn torment_as<T: DeserializeOwned>(good: &[u8]) {
    torment(good, |bytes| record::decode::<T>(bytes).map(drop).map_err(|error| error.to_string()));
}

/// A request of each shape that has numbers to compute with.
fn calls(tenure: Tenure, file: InodeId, blob: &Blob, map: &PoolMap) -> Vec<Call> {
    let inode = file;
    let offset = 5;
    let len = 7;
    let name = || b"x".to_vec().into();
    let blob = Blob {
        id: millrace_core::ids::BlobId { writer: tenure.writer, serial: 99, ..blob.id },
        ..blob.clone()
    };
    let extent = millrace_protocol::inode::Extent { offset, len, blob: blob.id, blob_offset: 1 };
    let written =
        Written { missing: Vec::new(), generations: blob.generations(map), targets: blob.targets(map), blob };
    let lock = Lock {
        is_flock: false,
        mode: LockMode::Shared,
        owner: 1,
        handle: 1,
        pid: 1,
        start: 1,
        end: 9,
        guards_memory: false,
    };
    let member = Member {
        inode,
        pieces: vec![millrace_protocol::metadata::Piece { extent, append: true }],
        source: MemberSource::Writes(millrace_protocol::inode::Time(1, 1)),
    };
    let mutations = [
        Mutation::CommitBundle(Bundle { blobs: vec![written.clone()], members: vec![member] }),
        Mutation::Commit(Commit {
            ownership: None,
            inode,
            blobs: vec![written],
            pieces: vec![millrace_protocol::metadata::Piece { extent, append: false }],
            replaces: None,
            unchanged_since: Some(1),
        }),
        Mutation::Create {
            parent: InodeId::ROOT,
            name: name(),
            mode: 0o100_644,
            uid: 0,
            gid: 0,
            umask: 0,
            device: 0,
            target: None,
        },
        Mutation::SetAttr(inode, Changes { size: Some(9), ..Changes::default() }),
        Mutation::Allocate { inode, offset, len, punch: true, keep_size: false },
        Mutation::Copy { source: inode, source_offset: 1, inode, offset, len },
        Mutation::SetLock { inode, lock, pages: Default::default(), is_closing: true },
        Mutation::CreateNameless { parent: InodeId::ROOT, new: NewInode::with_mode(0o600) },
    ];
    let queries = [
        Query::Map { inode, offset },
        Query::List { directory: InodeId::ROOT, after: 0, limit: 9, with_attrs: true },
        Query::TestLock { inode, lock },
    ];
    let mutations = mutations.map(|mutation| {
        Call::Mutate(tenure, Ticket { slot: 0, sequence: 1, origin: None, time: None }, mutation)
    });
    mutations.into_iter().chain(queries.map(|query| Call::Query(tenure, query))).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_record_is_decoded_or_refused_in_little_memory() {
    let bed = Bed::new(3, "2+1", None).await;
    bed.client("a").await.save("f", b"some bytes").await.unwrap();
    let view = bed.catalog.view().await.unwrap();
    let blob = bed.stored(b"b").await;
    torment_as::<Blob>(&blob);
    torment_as::<Attr>(&record::stored(&Attr::new(
        InodeId(2),
        0o100_644,
        0,
        0,
        millrace_protocol::inode::Time(1, 2),
    )));
    torment_as::<PoolMap>(&record::stored(&view.map));
    torment_as::<Volume>(&record::stored(&bed.catalog.volume(bed.volume).await.unwrap().volume));
    torment_as::<Credential>(&record::stored(&bed.keys.cluster_key.issue(Permissions::Cluster)));
    for call in calls(
        Tenure { session: SessionId(1), writer: WriterId(1) },
        InodeId(2),
        &record::decode(&blob).unwrap(),
        &view.map,
    ) {
        torment_as::<Request>(&record::message(&Request::Namespace(bed.volume, call)));
    }
    let entries = bed.catalog.engine.scan(b"M".to_vec()..b"q".to_vec(), 99).await.unwrap();
    for (key, value) in entries.iter().filter(|(key, _)| b"Mp".contains(&key[0])).step_by(3) {
        torment(value, |bytes| {
            let picture = Picture::of(entries.iter().cloned().chain([(key.clone(), bytes.to_vec())]), false);
            picture.view().map(|view| drop(view.trouble())).map_err(|error| error.to_string())
        });
    }
    torment_as::<target::Reply>(&record::message(&target::Reply::Ok(Default::default())));

    let piece = Piece {
        object: Object::new(b"a/b", Kind::File, 9, "v"),
        number: 0,
        place: Some(Default::default()),
        repack: false,
    };
    let page = Page { source: "s".into(), pieces: vec![piece; 2] }.encode().unwrap();
    torment(&page[4..], |bytes| Page::decode(bytes).map(drop).map_err(|error| error.to_string()));

    let label = std::fs::read(bed.drive(0).join("label")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let (magic, body) = label.split_at(label.iter().position(|byte| *byte == b'\n').unwrap() + 1);
    torment(body, |bytes| {
        std::fs::write(folder.path().join("label"), [magic, bytes].concat()).unwrap();
        Folder::identify(folder.path()).map(drop).map_err(|error| error.to_string())
    });
    std::fs::File::create(folder.path().join("label")).unwrap().set_len(1 << 40).unwrap();
    assert!(Folder::identify(folder.path()).is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn servers_answer_forged_requests_and_keep_serving() {
    let bed = Bed::new(1, "1+0", None).await;
    let mut rng = Rng::with_seed(0);
    let client = bed.client("a").await;
    client.save("f", b"some bytes").await.unwrap();
    let view = bed.catalog.view().await.unwrap();
    let file = client.stat("f").await.unwrap().id;
    let blob = record::decode::<Blob>(&bed.stored(b"b").await).unwrap();
    let token =
        bed.keys.cluster_key.issue(Permissions::Volume { volume: bed.volume, expires_unix_s: u64::MAX });
    let metadata = Tcp::tls_server(&bed.keys)
        .unwrap()
        .connect(view.nodes[0].metadata, &token, RouteId::generate())
        .await
        .unwrap();
    let data = Tcp::default().connect(view.nodes[0].data.address, &token, RouteId::generate()).await.unwrap();
    // A handler that panics never answers.
    let ask = async |connection: &dyn millrace_transport::Connection, head: Vec<u8>| {
        let shown = head.escape_ascii().to_string();
        let payload = Some(Arc::new(millrace_core::buffer::Buffer::copy_of(b"x")));
        let call = connection.call(millrace_transport::Request {
            head,
            payload,
            reply_capacity: CELL_BYTES,
            landing: None,
        });
        (tokio::time::timeout(Duration::from_secs(60), call).await.expect(&shown).unwrap().head, shown)
    };
    let open =
        Request::Namespace(bed.volume, Call::Open { client: "forger".into(), resume: false, nonce: 1 });
    let tenure =
        bed.pool(Duration::from_secs(60)).await.metadata.call::<Box<Opened>>(open).await.unwrap().tenure;
    let mut calls = calls(tenure, file, &blob, &view.map);
    for round in 2..600 {
        for call in &mut calls {
            if let Call::Mutate(_, ticket, mutation) = call {
                ticket.sequence = round;
                ticket.slot = rng.u16(..100);
                if let Mutation::Commit(commit) = mutation {
                    commit.blobs[0].blob.id.serial = round;
                    commit.pieces[0].extent.blob.serial = round;
                }
                if let Mutation::CommitBundle(bundle) = mutation {
                    bundle.blobs[0].blob.id.serial = 1000 + round;
                    bundle.members[0].pieces[0].extent.blob.serial = 1000 + round;
                }
            }
            // By position, so that more of the changes fall on values.
            let (reply, shown) = ask(
                &*metadata,
                forge(&mut rng, &record::stored(&Request::Namespace(bed.volume, call.clone()))),
            )
            .await;
            let reply = record::decode::<Response>(&reply).unwrap().reply;
            assert!(
                !matches!(reply, Err(MetadataError::Unavailable(_) | MetadataError::Damaged(_))),
                "{reply:?} for {shown}"
            );
        }
        let shard = blob.shard(0, 0);
        let cell_bytes = CELL_BYTES as u32;
        let checksums = millrace_core::checksum::Checksums::of(shard, 0, b"x");
        for operation in [
            target::Operation::Get { shard, cell_bytes, offset: 0, len: 9 },
            target::Operation::Check { shard, cell_bytes, len: 10 },
            target::Operation::Put { shard, cell_bytes, checksums },
        ] {
            let request = target::Request { drive: view.map.targets[0].drive, operation, sender: None };
            let _: target::Reply =
                record::decode(&ask(&*data, forge(&mut rng, &record::stored(&request))).await.0).unwrap();
        }
    }
    client.save("g", b"still here").await.unwrap();
    assert!(
        client.load("g").await.unwrap() == b"still here"
            && bed.catalog.view().await.unwrap().served(TargetId(0)).is_some()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn both_ports_turn_away_strangers_and_bad_frames() {
    let bed = Bed::new(1, "1+0", None).await;
    let mut rng = Rng::with_seed(0);
    let member = bed.catalog.view().await.unwrap().nodes[0].clone();
    for (transport, address) in
        [(Tcp::tls_server(&bed.keys).unwrap(), member.metadata), (Tcp::default(), member.data.address)]
    {
        let stranger = transport
            .connect(address, &ClusterKey::generate().issue(Permissions::Cluster), RouteId::generate())
            .await;
        assert!(matches!(stranger, Err(millrace_transport::Error::Refused(_))));
        for _ in 0..200 {
            let body = if rng.bool() {
                record::message(&Request::ListVolumes)
            } else {
                random_bytes(rng.u64(..), rng.usize(..2000))
            };
            let lengths = [body.len() as u32, 0, 0]
                .map(|len| if rng.u8(..4) == 0 { u32::MAX >> rng.u8(..32) } else { len });
            let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
            let mut answer = Vec::new();
            let _ = socket
                .write_all(&[&[0; 8][..], &lengths.map(u32::to_le_bytes).concat(), &body].concat())
                .await;
            let _ = socket.shutdown().await;
            let _ = socket.read_to_end(&mut answer).await;
            assert!(answer.len() < 10, "no more than a TLS alert: {answer:?}");
        }
    }
    bed.client("a").await.save("f", b"x").await.unwrap();
}

/// While client daemons are replaced in turns, those of version 0.1.0 must keep their sessions and store their writes.
#[test]
fn the_requests_of_a_mount_that_awaits_its_upgrade_are_understood() {
    let tenure = json!({"session": 1, "lease": 1});
    let heartbeat = record::message(&json!({"Heartbeat": {"tenure": tenure, "released": []}}));
    assert!(matches!(record::decode(&heartbeat), Ok(Call::Heartbeat { audience: None, .. })));
    let create =
        json!({"parent": 1, "name": "f", "mode": 0o100_644, "uid": 5, "gid": 6, "device": 0, "target": null});
    let create = record::message(&json!({"Create": create}));
    assert!(matches!(record::decode(&create), Ok(Mutation::Create { uid: 5, umask: 0, .. })));
    let orphans = record::message(&Reply::from(vec![InodeId(7)]));
    assert_eq!(record::decode::<Value>(&orphans).unwrap(), json!({"Orphans": [7]}));
    let stored = record::message(&target::Reply::Ok(Default::default()));
    assert!(matches!(record::decode::<Result<Checksums, target::Error>>(&stored), Ok(Ok(_))));
}
