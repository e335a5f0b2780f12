//! What the pool does for teams: limits that change, guests, locks, and the sizes of snapshots.

use std::time::Duration;

use millrace_admin::volumes::{self, CopyKind};
use millrace_client::{
    fs::{FileSystem, Options},
    pool::PoolClient,
};
use millrace_core::{clock::unix_seconds, ids::InodeId};
use millrace_protocol::{
    error::Error,
    metadata::Request,
    teams::{ANY_TEAM, Access, Audience, TeamLimits},
    volume::{Guest, Modification, Rates, Setting},
};
use millrace_simulation::{
    bed::Bed,
    client::Client,
    helpers::{eventually, random_bytes},
};
use millrace_transport::{
    credential::{CredentialSource, MAX_SOURCES, Permissions},
    keys::Identity,
    peers::Mode,
};

const MIB: usize = 1 << 20;

#[tokio::test(flavor = "multi_thread")]
async fn a_mount_follows_its_limits_and_its_grant() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("guest").await;
    let metadata = &client.0.pool().metadata;
    let guest = Guest { name: "shared".into(), folder: InodeId::ROOT, is_writable: true };
    metadata.set_guests(bed.volume, vec![guest.clone()]).await.unwrap();
    assert_eq!(metadata.find_host("shared").await.unwrap().unwrap().volume.id, bed.volume);
    client.0.serve(Audience { team: Some("a".into()), guest: Some(guest.clone()) }).await.unwrap();
    eventually("it may write", async || client.0.check_writable().is_ok()).await;
    assert!(client.0.throttle().is_none());

    for setting in [Setting::To(100), Setting::Removed] {
        let modification = Modification { requests_per_second: setting, ..Modification::default() };
        metadata.modify_volume(bed.volume, modification).await.unwrap();
        eventually("the limit applies", async || {
            client.0.throttle().is_some() == (setting != Setting::Removed)
        })
        .await;
    }
    let limit = Rates { bytes_per_second: Some(1 << 20), requests_per_second: None };
    metadata.set_team_limits(TeamLimits([(ANY_TEAM.into(), limit)].into())).await.unwrap();
    eventually("the team's limit applies", async || client.0.throttle().is_some()).await;

    let changes = [
        (Guest { is_writable: false, ..guest.clone() }, Access::ReadOnly),
        (Guest { folder: InodeId(9), ..guest }, Access::Withdrawn),
    ];
    for (guest, access) in changes {
        metadata.set_guests(bed.volume, vec![guest]).await.unwrap();
        eventually("its access changes", async || client.0.terms().access == access).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_teams_limit_is_divided_by_one_server_whichever_is_asked() {
    let bed = Bed::new(3, "2+1", None).await;
    let mut mounts = Vec::new();
    for _ in 0..6 {
        mounts.push(bed.pool(Duration::from_secs(60)).await);
    }
    let limit = Rates { bytes_per_second: Some(6000), requests_per_second: None };
    mounts[0].metadata.set_team_limits(TeamLimits([("a".into(), limit)].into())).await.unwrap();
    let shares = async |team: &str| {
        let mut shares = Vec::new();
        for (mount, pool) in (0..).zip(&mounts) {
            let request = Request::TeamDemand { team: team.into(), mount, demand: Rates::default() };
            shares.push(pool.metadata.call::<Rates>(request).await.unwrap().bytes_per_second);
        }
        shares
    };
    eventually("each has a sixth", async || shares("a").await == [Some(1000); 6]).await;
    assert_eq!(shares("b").await, [None; 6]);
}

#[tokio::test(flavor = "multi_thread")]
async fn snapshots_count_once_what_they_share_and_a_locked_one_cannot_go() {
    let mut bed = Bed::new(3, "2+1", None).await;
    bed.use_new_volume("source", None, |_| ()).await;
    let client = bed.client("a").await;
    let metadata = &client.0.pool().metadata;
    let snapshot =
        async |name| volumes::copy(metadata, "source", name, CopyKind::Snapshot).await.unwrap().volume.id;
    let measure = async |ids: &[_]| metadata.measure_snapshots(ids.to_vec()).await.unwrap() as usize / MIB;

    client.save("kept", &random_bytes(1, 4 * MIB)).await.unwrap();
    client.save("old", &random_bytes(2, 2 * MIB)).await.unwrap();
    let first = snapshot("first").await;
    client.remove("old").await.unwrap();
    client.save("new", &random_bytes(3, MIB)).await.unwrap();
    eventually("the file has gone", async || measure(&[bed.volume]).await == 5).await;
    assert_eq!(measure(&[first, bed.volume]).await, 7);
    let second = snapshot("second").await;
    client.remove("new").await.unwrap();
    eventually("the file has gone", async || measure(&[bed.volume]).await == 4).await;
    let third = snapshot("third").await;
    let sums =
        [measure(&[first]).await, measure(&[first, third]).await, measure(&[first, second, third]).await];
    assert_eq!(sums, [6, 6, 7]);

    let until_s = unix_seconds() + 1000;
    metadata.lock_snapshot(first, until_s).await.unwrap();
    assert!(
        metadata.lock_snapshot(first, until_s - 1).await.unwrap_err().to_string().contains("only move later")
    );
    assert!(matches!(metadata.delete_volume(first).await, Err(Error::Locked { .. })));
    assert!(matches!(bed.catalog.delete_volume(first).await, Err(Error::Locked { .. })));
    assert!(metadata.lock_snapshot(bed.volume, until_s).await.is_err());
    metadata.lock_snapshot(second, unix_seconds() + 1).await.unwrap();
    eventually("a lock ends", async || metadata.delete_volume(second).await.is_ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backups_token_reads_its_snapshot_and_changes_nothing() {
    let mut bed = Bed::new(3, "2+1", None).await;
    let stranger = bed.volume;
    bed.use_new_volume("source", None, |_| ()).await;
    let owner = bed.client("owner").await;
    owner.save("f", b"kept").await.unwrap();
    let snapshot = volumes::copy(&owner.0.pool().metadata, "source", "s", CopyKind::Snapshot).await;
    let snapshot = snapshot.unwrap().volume.id;
    let mount = async |volume, source, wanted| {
        let permissions =
            Permissions::Reader { volume, sources: [source; MAX_SOURCES], expires_unix_s: u64::MAX };
        let credential = CredentialSource::Fixed(bed.keys.cluster_key.issue(permissions));
        let identity = Identity { credential, ..bed.keys.identity() };
        let pool =
            PoolClient::connect(bed.seed(), &identity, Mode::Tcp, Duration::from_secs(2)).await.unwrap();
        FileSystem::mount(pool, wanted, Options { client: "backup".into(), journal: None }).await.map(Client)
    };

    let reader = mount(snapshot, bed.volume, snapshot).await.unwrap();
    let handle = reader.0.open(reader.stat("f").await.unwrap().id, false).await.unwrap().handle;
    assert_eq!(reader.read(handle).await.unwrap(), b"kept");
    assert_eq!(reader.0.pool().metadata.delete_volume(snapshot).await, Err(Error::Denied));
    for other in [bed.volume, stranger] {
        assert!(mount(snapshot, bed.volume, other).await.is_err());
    }

    let reader = mount(snapshot, stranger, snapshot).await.unwrap();
    let handle = reader.0.open(reader.stat("f").await.unwrap().id, false).await.unwrap().handle;
    assert!(reader.read(handle).await.is_err());
    assert!(mount(bed.volume, bed.volume, bed.volume).await.unwrap().remove("f").await.is_err());
    assert_eq!(owner.load("f").await.unwrap(), b"kept");
}
