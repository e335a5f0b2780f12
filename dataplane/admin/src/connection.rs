//! Reaching the metadata servers: finding one that answers, and following a volume to its owner.
//!
//! Any server answers for the catalog, and only a volume's owner answers for that volume. The client remembers who last
//! answered for each, and otherwise asks a server at random, which redirects it if need be. What it remembers is only
//! a hint, and is forgotten at the first failure.

use std::{collections::HashMap, io, net::SocketAddr, sync::Arc, time::Duration};

use millrace_core::{endpoint::Endpoint, ids::VolumeId, record};
use millrace_protocol::{
    error::{Error, Result},
    inode::cookie,
    metadata::{Reply, Request, Response},
    picture::{News, Picture, Question, Scope, Wait},
    view::PoolView,
};
use millrace_transport::{
    Transport,
    keys::Identity,
    peers::{Mode, Peers},
    tcp::Tcp,
};
use parking_lot::Mutex;

use crate::{
    backoff::Backoff,
    following::{LocalPicture, NewsSource, Replica},
    servers::{Seed, Servers},
};

/// How long one server gets to answer, before another is tried.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The same for a read of the archive, which the server must first fetch from S3.
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(30);
/// A call that has met fewer silent servers than this asks another even after its I/O timeout, since a single one can
/// outlast a short timeout.
const SILENCES_PER_CALL: u32 = 3;

/// Requests that had better all go to one server.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Route {
    Catalog,
    /// Another server would have to send everything again.
    News(Scope),
    Owner(VolumeId, u8),
    /// By a hash of the team's name.
    Team(u64),
}

struct Answer {
    from: SocketAddr,
    response: Response,
}

/// A client of one pool's metadata servers. It connects on first use.
pub struct MetadataClient {
    peers: Peers,
    servers: Servers,
    /// Who last answered for each route.
    preferred: Mutex<HashMap<Route, SocketAddr>>,
    replicas: Mutex<HashMap<Scope, Arc<Replica>>>,
    local: Option<Arc<dyn LocalPicture>>,
    /// How long a call keeps trying.
    pub io_timeout: Duration,
}

impl MetadataClient {
    pub fn new(seed: Seed, identity: &Identity, io_timeout: Duration) -> io::Result<Self> {
        Ok(Self::over(Arc::new(Tcp::tls_client(&identity.authority)?), seed, identity, io_timeout))
    }

    /// A client over any transport, such as a simulated one.
    pub fn over(
        transport: Arc<dyn Transport>,
        seed: Seed,
        identity: &Identity,
        io_timeout: Duration,
    ) -> Self {
        let peers = Peers::new(Mode::Tcp, transport, identity.credential.clone());
        Self {
            peers,
            servers: Servers::new(seed),
            preferred: Mutex::default(),
            replicas: Mutex::default(),
            local: None,
            io_timeout,
        }
    }

    /// Has the client take its views from a picture in this process. It then does not wait for a change.
    pub fn with_local(self, picture: Arc<dyn LocalPicture>) -> Self {
        Self { local: Some(picture), ..self }
    }

    /// Sends any request, and expects a reply of type `T`. Prefer the typed methods, which know the type.
    pub async fn call<T: TryFrom<Reply, Error = Error>>(&self, request: Request) -> Result<T> {
        self.exchange(&request).await?.reply?.try_into()
    }

    /// The pool as it is now. Only what has changed since the last call is fetched.
    pub async fn view(&self) -> Result<Arc<PoolView>> {
        self.view_after(Wait::UntilCurrent).await
    }

    /// The pool once `wait` is over. The servers are learned from it.
    pub async fn view_after(&self, wait: Wait) -> Result<Arc<PoolView>> {
        let view = match (&self.local, wait) {
            (Some(local), Wait::UntilCurrent) => local.make_current().await.and_then(|()| local.view())?,
            (Some(local), Wait::ForChange) => local.view()?,
            (None, _) => self.follow(Scope::Pool, wait, Picture::view).await?,
        };
        self.servers.set_known(view.nodes.iter().map(|node| node.metadata).collect());
        Ok(view)
    }

    /// Replaces the seed with one server, for a client that was made before that had its address.
    pub fn note_server(&self, server: SocketAddr) {
        self.servers.set_seed(Seed::Addresses(vec![server]));
    }

    /// The latest view that any call has fetched.
    pub fn known_view(&self) -> Result<Arc<PoolView>> {
        match &self.local {
            Some(local) => local.view(),
            None => self.replicas.lock().entry(Scope::Pool).or_default().picture.lock().view(),
        }
    }

    /// Brings this client's picture of a scope up to date, and looks at it.
    pub(crate) async fn follow<T>(
        &self,
        scope: Scope,
        wait: Wait,
        look: fn(&Picture) -> Result<T>,
    ) -> Result<T> {
        let replica = self.replicas.lock().entry(scope).or_default().clone();
        // The caller ahead of this one may be on its way past silent servers.
        let patience = self.io_timeout.max(SILENCES_PER_CALL * CALL_TIMEOUT);
        replica.advance(&AnyServer { client: self, scope }, wait, patience).await?;
        look(&replica.picture.lock())
    }

    /// Sends a request once, to this server.
    pub async fn call_server<T>(&self, server: SocketAddr, request: &Request, timeout: Duration) -> Result<T>
    where
        T: TryFrom<Reply, Error = Error>,
    {
        let message = millrace_transport::Request { head: record::message(request), ..Default::default() };
        self.attempt(server, message, timeout).await?.reply?.try_into()
    }

    /// Sends a request until a server gives a final answer, or the I/O timeout passes. Every request is safe to repeat.
    /// After an error, a mutation may or may not have been applied.
    pub async fn exchange(&self, request: &Request) -> Result<Response> {
        let route = match *request {
            Request::Namespace(volume, _) => Route::Owner(volume, 0),
            Request::Part(part, _) => Route::Owner(part.volume, part.index),
            Request::FromTeam { volume, part, .. } => Route::Owner(volume, part.map_or(0, |part| part.index)),
            Request::Follow(scope, _) => Route::News(scope),
            Request::TeamDemand { ref team, .. } => Route::Team(cookie(team.as_bytes())),
            _ => Route::Catalog,
        };
        let head = record::message(request);
        let mut backoff = Backoff::new(self.io_timeout);

        // Reads of the archive are spread over all servers.
        let reads_archive = matches!(request, Request::ReadArchive { .. });
        let timeout = if reads_archive { ARCHIVE_TIMEOUT } else { CALL_TIMEOUT };
        let mut server = if reads_archive { None } else { self.preferred.lock().get(&route).copied() };

        let mut has_been_redirected = false;
        let mut silences = 0;
        loop {
            let message = millrace_transport::Request { head: head.clone(), ..Default::default() };
            let answer = self.attempt_any(server.take(), message, timeout).await;
            let is_silence = answer.is_err();
            let trouble = match answer {
                Err(trouble) => trouble,
                Ok(Answer { from, response }) => match response.reply {
                    Err(Error::NotOwner(owner)) => {
                        let is_first_redirect = !std::mem::replace(&mut has_been_redirected, true);
                        server = Some(owner);
                        if is_first_redirect {
                            continue;
                        }
                        Error::Unavailable(format!("the volume's owner at {owner} does not answer"))
                    }
                    // Another server may be serving, or the right metadata may be put back.
                    Err(trouble @ (Error::Unavailable(_) | Error::Halted(_))) => trouble,
                    _ => {
                        self.preferred.lock().insert(route, from);
                        return Ok(response);
                    }
                },
            };

            tracing::debug!(%trouble, "retrying a metadata request");
            self.preferred.lock().remove(&route);
            silences += u32::from(is_silence);
            if backoff.wait().await {
                continue;
            }
            if !is_silence || silences >= SILENCES_PER_CALL {
                return Err(trouble);
            }
            match self.servers.pick().await {
                Ok(other) if !self.servers.is_suspect(other) => server = Some(other),
                _ => return Err(trouble),
            }
        }
    }

    /// Sends a message once, to `server` or else to any. Every failure is [`Error::Unavailable`].
    async fn attempt_any(
        &self,
        server: Option<SocketAddr>,
        message: millrace_transport::Request,
        timeout: Duration,
    ) -> Result<Answer> {
        let from = match server {
            Some(server) => server,
            None => self.servers.pick().await.map_err(|error| Error::Unavailable(error.to_string()))?,
        };
        Ok(Answer { from, response: self.attempt(from, message, timeout).await? })
    }

    /// Sends a message once. Every failure is [`Error::Unavailable`].
    async fn attempt(
        &self,
        address: SocketAddr,
        message: millrace_transport::Request,
        timeout: Duration,
    ) -> Result<Response> {
        let endpoint = Endpoint { address, rdma: false, tls: false };
        match self.peers.call(endpoint, message, timeout).await {
            Ok(reply) => record::decode(&reply.head).map_err(|error| Error::Unavailable(error.to_string())),
            Err(error) => {
                self.servers.suspect(address);
                self.preferred.lock().retain(|_, server| *server != address);
                Err(Error::Unavailable(format!("{address}: {error}")))
            }
        }
    }
}

/// Whichever server answers, as the source of one scope's news.
struct AnyServer<'a> {
    client: &'a MetadataClient,
    scope: Scope,
}

impl NewsSource for AnyServer<'_> {
    async fn ask(&self, question: Question) -> Result<News> {
        self.client.call(Request::Follow(self.scope, question)).await
    }
}
