//! The metadata server that every storage node runs.
//!
//! The server checks each request against its peer's permissions. It answers a request about the pool from the
//! catalog, and passes a call about a volume to that volume's owner, which it starts if need be. If the mirror shows
//! the volume to be another node's, or the owner finds that in the engine, the answer is that node's address.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use millrace_admin::connection::MetadataClient;
use millrace_core::{
    blob::MAX_BLOB_BYTES,
    crowd::{Crowd, Standing},
    ids::{BlobId, VolumeId},
    record,
};
use millrace_protocol::{
    division::MAX_PARTS,
    error::{Error, Result},
    metadata::{Call, Mutation, Part, Reply, Request, Response},
    picture::Scope,
    view::NodeReport,
    volume::{Modification, Setting, Volume},
};
use millrace_telemetry::metrics::{Counter, Histogram, outcome};
use millrace_transport::{Handler, Listener, Message, Service, Transport, credential::Permissions};
use parking_lot::Mutex;
use serde_bytes::ByteBuf;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use crate::{
    archive::Archive,
    catalog::Catalog,
    keys,
    keys::kind,
    locked_revisions::LockedRevisions,
    membership::Membership,
    mirror::Mirror,
    namespace::cache_grants::CacheGrants,
    owner::{Job, Owner, QUEUE_DEPTH},
    records::OwnerRecord,
    team_shares::TeamShares,
};

pub const DEFAULT_SESSION_TIMEOUT: Duration = Duration::from_secs(60);
/// About a third of what one core can answer.
pub const DEFAULT_BUSY_CALLS_PER_SECOND: u32 = 20_000;

const MAX_ARCHIVE_READ_BYTES: u32 = 2 << 20;

static REQUESTS: Counter<2> =
    Counter::new("metadata_requests", "Requests served by metadata servers", ["kind", "result"]);

static SECONDS: Histogram<1> =
    Histogram::seconds("metadata_request_seconds", "How long queries and mutations took", ["kind"]);

/// How to reach a volume's owner on this server.
struct OwnerHandle {
    /// It is closed once the owner has stopped.
    queue: mpsc::Sender<Job>,
    /// These outlive the owner, so that its successor here can recall them.
    grants: Arc<Mutex<CacheGrants>>,
}

/// The `kind` by which a request is counted.
#[derive(Clone, Copy)]
enum RequestKind {
    Query,
    Mutation,
    Session,
    Archive,
    Catalog,
}

impl RequestKind {
    fn of(request: &Request) -> Self {
        match request {
            Request::Namespace(_, call) | Request::Part(_, call) => match call {
                Call::Query(..) | Call::QueryWithGrant { .. } => Self::Query,
                Call::Mutate(..) => Self::Mutation,
                _ => Self::Session,
            },
            Request::TeamDemand { .. } => Self::Session,
            Request::ReadArchive { .. } => Self::Archive,
            _ => Self::Catalog,
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Query => "query",
            Self::Mutation => "mutation",
            Self::Session => "session",
            Self::Archive => "archive",
            Self::Catalog => "catalog",
        }
    }

    fn is_timed(self) -> bool {
        matches!(self, Self::Query | Self::Mutation)
    }
}

/// The volumes that were found to have no work undone, each with the owner that it last had.
#[derive(Default)]
pub struct Examined(BTreeMap<(VolumeId, u8), Option<OwnerRecord>>);

#[derive(Clone, Copy)]
pub struct Settings {
    pub session_timeout: Duration,
    pub trash_retention: Duration,
    /// An owner that answers this many queries and mutations asks for its volume to be split.
    pub busy_calls_per_second: u32,
}

pub struct Server {
    catalog: Catalog,
    mirror: Arc<Mirror>,
    membership: Arc<Membership>,
    peers: Arc<MetadataClient>,
    settings: Settings,
    owners: Mutex<HashMap<(VolumeId, u8), OwnerHandle>>,
    interrupted: Arc<Mutex<BTreeSet<(VolumeId, u8)>>>,
    team_shares: TeamShares,
    crowd: Crowd,
    locked_revisions: LockedRevisions,
    /// The pool's archive, if it has one. It is set before the server listens.
    pub archive: OnceLock<Archive>,
}

impl Server {
    pub fn new(
        catalog: Catalog,
        mirror: Arc<Mirror>,
        membership: Arc<Membership>,
        peers: MetadataClient,
        settings: Settings,
    ) -> Arc<Self> {
        Arc::new(Self {
            catalog,
            mirror,
            membership,
            peers: Arc::new(peers),
            settings,
            owners: Mutex::default(),
            interrupted: Arc::default(),
            team_shares: TeamShares::default(),
            crowd: Crowd::default(),
            locked_revisions: LockedRevisions::default(),
            archive: OnceLock::new(),
        })
    }

    /// Listens, and has the membership publish the address. `transport` should be TLS.
    pub async fn listen(
        &self,
        transport: &dyn Transport,
        address: SocketAddr,
        service: Service,
    ) -> io::Result<Listener> {
        let listener = transport.listen(address, service).await.map_err(io::Error::other)?;
        self.membership.set_metadata_address(listener.address);
        self.peers.note_server(listener.address);
        Ok(listener)
    }

    fn running_owner(&self, volume: VolumeId, part: u8) -> Option<mpsc::Sender<Job>> {
        self.owners
            .lock()
            .get(&(volume, part))
            .map(|owner| owner.queue.clone())
            .filter(|queue| !queue.is_closed())
    }

    /// The other live server that owns a part, by the mirror. A thousand mounts that look for it thus cost the engine nothing.
    fn owner_elsewhere(&self, volume: VolumeId, part: u8) -> Option<SocketAddr> {
        let own = self.membership.current().ok()?;
        let report =
            self.mirror.read(|picture| match picture.record::<OwnerRecord>(&keys::owner(volume, part))? {
                Some(owner) if owner.node != own => picture.record::<NodeReport>(&owner.node.key()),
                _ => Ok(None),
            });
        Some(report.ok()??.metadata)
    }

    /// The queue of the volume's owner on this server. It starts an owner if none is running.
    fn owner(&self, volume: VolumeId, part: u8) -> mpsc::Sender<Job> {
        let mut owners = self.owners.lock();
        if let Some(running) = owners.get(&(volume, part)).filter(|owner| !owner.queue.is_closed()) {
            return running.queue.clone();
        }

        owners.retain(|_, owner| !owner.queue.is_closed() || !owner.grants.lock().is_empty());
        let grants = owners.remove(&(volume, part)).map(|stopped| stopped.grants).unwrap_or_default();
        let (queue, jobs) = mpsc::channel(QUEUE_DEPTH);
        owners.insert((volume, part), OwnerHandle { queue: queue.clone(), grants: grants.clone() });
        let owner = Owner {
            catalog: self.catalog.clone(),
            membership: self.membership.clone(),
            volume,
            grants,
            interrupted: self.interrupted.clone(),
            part,
            peers: self.peers.clone(),
            busy_calls_per_second: self.settings.busy_calls_per_second,
            session_timeout: self.settings.session_timeout,
        };
        tokio::spawn(owner.run(jobs));
        queue
    }

    /// Starts the owners again that an error stopped, and that no client has asked for since.
    pub fn resume_interrupted(&self) {
        let interrupted = std::mem::take(&mut *self.interrupted.lock());
        for (volume, part) in interrupted {
            self.owner(volume, part);
        }
    }

    /// Takes on the volumes whose owner died with work undone and that no client has asked for since, so that their
    /// sessions expire and their deleted files give back their space. A volume is looked into once for each owner.
    pub async fn adopt_abandoned(&self, examined: &mut Examined) -> Result<()> {
        let earlier = std::mem::take(&mut examined.0);
        let volumes = self.catalog.known_volumes()?.into_iter().filter(Volume::exists);
        for (volume, part) in
            volumes.flat_map(|volume| (0..volume.division.parts).map(move |part| (volume.id, part)))
        {
            let (owner, is_alive) = self.mirror.read(|picture| {
                let owner = picture.record::<OwnerRecord>(&keys::owner(volume, part))?;
                Ok((owner, owner.is_some_and(|owner| picture.get(&owner.node.key()).is_some())))
            })?;
            if is_alive {
                continue;
            }
            if earlier.get(&(volume, part)) != Some(&owner) && self.has_work_undone(volume).await? {
                self.owner(volume, part);
            } else {
                examined.0.insert((volume, part), owner);
            }
        }
        Ok(())
    }

    async fn has_work_undone(&self, volume: VolumeId) -> Result<bool> {
        let kinds = [kind::SESSION, kind::ORPHAN, kind::UNFINISHED, kind::LET_GO];
        let lists = kinds.map(|kind| (keys::under(&keys::namespace(volume).kind(kind)), 1));
        Ok(self.catalog.layers(volume).await?.scan_many(&lists).await?.iter().any(|list| !list.is_empty()))
    }

    async fn forward(&self, volume: VolumeId, part: Option<Part>, call: Call) -> Response {
        let (caller, response) = oneshot::channel();
        let index = part.map_or(0, |part| part.index);
        if index >= MAX_PARTS {
            return Err(Error::Invalid("no volume has that part".into())).into();
        }
        let queue = match self.running_owner(volume, index) {
            Some(queue) => queue,
            None => match self.owner_elsewhere(volume, index) {
                Some(address) => return Err(Error::NotOwner(address)).into(),
                None => self.owner(volume, index),
            },
        };
        let _ = queue.send(Job { call, generation: part.map(|part| part.generation), caller }).await;
        response.await.unwrap_or_else(|_| Err(Error::Unavailable("the volume's owner stopped".into())).into())
    }

    async fn read_archive(&self, blob: BlobId, offset: u64, len: u32) -> Result<ByteBuf> {
        // The client tries again, since another server may already have the setting.
        let unset = || {
            Error::Unavailable(
                "the file is archived, and the pool has been started without its archive".into(),
            )
        };
        let archive = self.archive.get().ok_or_else(unset)?;
        if !(1..=MAX_ARCHIVE_READ_BYTES).contains(&len) || offset > 2 * MAX_BLOB_BYTES {
            return Err(Error::Invalid("no object has that range".into()));
        }
        match archive.store.get(&archive.key(blob), offset, len.into()).await {
            Ok(bytes) => Ok(ByteBuf::from(bytes)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::Invalid(error.to_string())),
            Err(error) => Err(Error::Unavailable(error.to_string())),
        }
    }

    fn check_archive(&self) -> Result<()> {
        let advice = "set the StorageCluster's spec.archive, or give `millrace local` --archive";
        let missing = || Error::Invalid(format!("archiveAfter needs an archive: {advice}"));
        self.archive.get().map(drop).ok_or_else(missing)
    }

    /// Refuses to let an import change a locked revision, or borrow from any volume but the one that the operator has
    /// named for it.
    async fn check_importer(&self, peer: Permissions, request: &Request) -> Result<()> {
        if let Request::Namespace(volume, ref call) | Request::Part(Part { volume, .. }, ref call) = *request
            && let Call::Mutate(_, _, mutation) = call
            && peer != Permissions::Cluster
        {
            let dataset = self.catalog.dataset_state(volume).await?;
            if matches!(mutation, Mutation::Borrow { source, .. } if dataset.lender != Some(source.volume)) {
                return Err(Error::Denied);
            }
            self.locked_revisions.check(&self.catalog, volume, &dataset.revisions, mutation).await?;
        }
        Ok(())
    }

    async fn answer_and_count(&self, peer: Permissions, request: Request) -> Response {
        let kind = RequestKind::of(&request);
        let began = Instant::now();
        let response = self.answer(peer, request).await.unwrap_or_else(|error| Err(error).into());
        REQUESTS.with([kind.label(), outcome(&response.reply)]).inc();
        if kind.is_timed() {
            SECONDS.with([kind.label()]).observe(began.elapsed().as_secs_f64());
        }
        response
    }

    async fn answer(&self, peer: Permissions, request: Request) -> Result<Response> {
        self.check_importer(peer, &request).await?;
        let catalog = &self.catalog;
        let reply: Reply = match request {
            Request::Namespace(volume, call) => return Ok(self.forward(volume, None, call).await),
            Request::Part(part, call) => return Ok(self.forward(part.volume, Some(part), call).await),
            Request::FromTeam { .. } => unreachable!("it is unwrapped before its permissions are checked"),
            Request::Follow(scope, question) => self.mirror.answer(scope, question).await?.into(),
            Request::Cover(protection) => catalog.cover(protection).await?.into(),
            Request::CreateVolume { spec, quota_bytes } => {
                if spec.tiers.archive_after_s.is_some() {
                    self.check_archive()?;
                }
                catalog.create_volume(spec, quota_bytes).await?.into()
            }
            Request::FindVolume(name) => catalog.find_volume(&name).await?.into(),
            Request::GetVolume(volume) => catalog.volume(volume).await?.into(),
            Request::ListVolumes => catalog.volumes().await?.into(),
            Request::DeleteVolume(volume) => {
                let trashed = catalog.trash_volume(volume, self.settings.trash_retention).await;
                if matches!(trashed, Err(Error::Mounted(_))) {
                    // Only an owner ends the sessions of clients that have died.
                    self.owner(volume, 0);
                }
                trashed?.into()
            }
            Request::ListTrash => catalog.trash().await?.into(),
            Request::UndeleteVolume { volume, name } => catalog.undelete_volume(volume, &name).await?.into(),
            Request::PurgeVolume(volume) => catalog.purge_volume(volume).await?.into(),
            Request::LabelVolume(volume, label) => catalog.label_volume(volume, label).await?.into(),
            Request::ModifyVolume(volume, modification) => {
                if let Modification { archive_after_s: Setting::To(_), .. } = modification {
                    self.check_archive()?;
                }
                catalog.modify_volume(volume, modification).await?.into()
            }
            Request::ListSnapshots(volume) => catalog.snapshots_of(volume).await?.into(),
            Request::LockSnapshot(volume, until_s) => catalog.lock_snapshot(volume, until_s).await?.into(),
            Request::MeasureSnapshots(volumes) => catalog.measure_snapshots(&volumes).await?.into(),
            Request::ListBlobSources(volume) => catalog.blob_sources(volume).await?.into(),
            Request::FindFolder(volume, path) => catalog.find_folder(volume, &path).await?.into(),
            Request::SetGuests(volume, guests) => catalog.set_guests(volume, guests).await?.into(),
            Request::FindHost(guest) => catalog.find_host(&guest).await?.into(),
            Request::SetTeamLimits(limits) => catalog.set_team_limits(&limits).await?.into(),
            Request::TeamDemand { team, mount, demand } => {
                self.team_shares.allot(catalog, self.membership.current()?, team, mount, demand)?.into()
            }
            Request::AdoptDataset { volume, name } => {
                catalog.adopt_dataset(volume, &name, self.settings.trash_retention).await?.into()
            }
            Request::UpdateDataset(volume, update) => catalog.update_dataset(volume, update).await?.into(),
            Request::ReportCache { report, lease } => catalog.report_cache(report, lease).await?.into(),
            Request::SetDraining(targets) => catalog.set_draining(&targets).await?.into(),
            Request::SetLeaving(nodes) => catalog.set_leaving(&nodes).await?.into(),
            Request::BackUp => catalog.ask_for_backup().await?.into(),
            Request::Secure(pool) => catalog.await_backups(pool).await?.into(),
            Request::ReadArchive { blob, offset, len } => self.read_archive(blob, offset, len).await?.into(),
            Request::Reclaim => catalog.reclaim().await?.into(),
        };
        Ok(Ok(reply).into())
    }
}

/// Whether a peer may make a request. What is not listed needs the whole cluster's permissions.
fn allows(peer: Permissions, request: &Request) -> bool {
    match request {
        Request::Follow(Scope::Pool, _) => true,
        Request::UpdateDataset(_, update) if !update.is_an_importers() => peer == Permissions::Cluster,
        Request::Namespace(volume, call) | Request::Part(Part { volume, .. }, call) => match call {
            Call::Expand { .. }
            | Call::SetQuota(_)
            | Call::CopyVolume(_)
            | Call::Divide(_)
            | Call::Loan(..) => peer == Permissions::Cluster,
            Call::Mutate(..) => peer.allows(*volume),
            _ => peer.may_read(*volume),
        },
        Request::GetVolume(volume) => peer.may_read(*volume),
        Request::UpdateDataset(volume, _) => peer.allows(*volume),
        Request::ReadArchive { blob, .. } if matches!(peer, Permissions::Reader { .. }) => {
            peer.may_read_blobs_of(blob.volume)
        }
        _ => peer == Permissions::Cluster,
    }
}

#[async_trait]
impl Handler for Server {
    async fn handle(&self, peer: Permissions, message: Message) -> Message {
        let mut standing = Standing::Clear;
        let request = record::decode(&message.head).map(|request| match request {
            Request::FromTeam { sender, volume, part, call } => {
                standing = self.crowd.count(sender, 1);
                Request::to_owner(volume, part, call)
            }
            request => request,
        });
        let response = match request {
            Ok(request) if allows(peer, &request) => self.answer_and_count(peer, request).await,
            Ok(_) => Err(Error::Denied).into(),
            Err(error) => Err(Error::Invalid(error.to_string())).into(),
        };
        Message { head: Response { standing, ..response }.encode(), payload: None }
    }
}

/// What a storage node answers with while it cannot serve the pool, so that status can say why.
#[derive(Default)]
pub struct Standby {
    pub reason: Mutex<String>,
}

#[async_trait]
impl Handler for Standby {
    async fn handle(&self, _: Permissions, _: Message) -> Message {
        let refusal = Response::from(Err(Error::Halted(self.reason.lock().clone())));
        Message { head: refusal.encode(), payload: None }
    }
}
