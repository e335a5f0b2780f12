//! The TCP transport, plain or inside TLS.
//!
//! All of a connection's calls share one stream, and replies come in any order. A frame is written whole, so a small
//! call would wait behind the payloads that were queued before it. [`Peers`](crate::peers::Peers) keeps them apart.

mod client;
mod server;
mod stream;

use std::{io, net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use self::{
    client::Client,
    stream::{Stream, tune},
};
use crate::{
    Connection, Error, Listener, Service, Transport,
    admission::RouteId,
    connection::CONNECT_TIMEOUT,
    credential::Credential,
    handshake,
    keys::{self, Authority, Keys, SERVER_NAME},
};

/// The largest head that TCP carries.
pub const MAX_HEAD_BYTES: usize = 8 << 20;

/// The TCP transport. The default is plain, both to connect and to listen.
#[derive(Clone, Default)]
pub struct Tcp {
    authority: Option<Authority>,
    acceptor: Option<TlsAcceptor>,
}

impl Tcp {
    /// A transport that connects with TLS. It fails now if the authority cannot be used.
    pub fn tls_client(authority: &Authority) -> io::Result<Self> {
        keys::connector(authority)?;
        Ok(Self { authority: Some(authority.clone()), acceptor: None })
    }

    /// A transport that both listens and connects with TLS.
    pub fn tls_server(keys: &Keys) -> io::Result<Self> {
        Ok(Self { acceptor: Some(keys.acceptor()?), ..Self::tls_client(&keys.identity().authority)? })
    }
}

#[async_trait]
impl Transport for Tcp {
    async fn connect(
        &self,
        address: SocketAddr,
        credential: &Credential,
        route: RouteId,
    ) -> Result<Arc<dyn Connection>, Error> {
        let connect = async {
            let socket = TcpStream::connect(address).await?;
            tune(&socket)?;
            let mut stream = match &self.authority {
                Some(authority) => {
                    let name = SERVER_NAME.try_into().expect("a valid name");
                    Stream::tls(keys::connector(authority)?.connect(name, socket).await?)
                }
                None => Stream::plain(socket),
            };
            handshake::as_client(&mut stream, credential, route).await?;
            Ok(Arc::new(Client::start(stream)) as Arc<dyn Connection>)
        };
        timeout(CONNECT_TIMEOUT, connect).await.map_err(|_| Error::timed_out())?
    }

    async fn listen(&self, address: SocketAddr, service: Service) -> Result<Listener, Error> {
        let listener = TcpListener::bind(address).await?;
        let address = listener.local_addr()?;
        Ok(Listener::new(address, server::accept_all(listener, self.acceptor.clone(), service)))
    }
}
