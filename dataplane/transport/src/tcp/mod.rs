//! The TCP transport, plain or inside TLS.
//!
//! A frame is a 20-byte header (call id, head length, payload length, reply capacity; little-endian),
//! the head and the payload. Replies come in any order.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Buf;
use millrace_core::{buffer::Buffer, endpoint::TransportKind};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter},
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    CONNECT_TIMEOUT, Connection, Error, Listener, Message, Request, Service, Transport,
    calls::Calls,
    check_sizes,
    credential::Credential,
    handshake,
    handshake::{Channel, MAX_HANDSHAKE_BYTES},
    keys,
    keys::{Authority, Keys, SERVER_NAME},
};

pub const MAX_HEAD_BYTES: usize = 8 << 20;
const MAX_CALLS_PER_CONNECTION: usize = 256;
/// A peer that stalls in the middle of a frame is cut off, so that it cannot pin the server's buffers.
const STALL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Default)]
pub struct Tcp {
    authority: Option<Authority>,
    acceptor: Option<TlsAcceptor>,
}

impl Tcp {
    pub fn tls_client(authority: &Authority) -> io::Result<Self> {
        keys::connector(authority)?;
        Ok(Self { authority: Some(authority.clone()), acceptor: None })
    }

    pub fn tls_server(keys: &Keys) -> io::Result<Self> {
        Ok(Self { acceptor: Some(keys.acceptor()?), ..Self::tls_client(&keys.identity().authority)? })
    }
}

struct Reader(BufReader<Box<dyn AsyncRead + Send + Unpin>>);
struct Writer(BufWriter<Box<dyn AsyncWrite + Send + Unpin>>);
struct Stream(Reader, Writer);

impl Stream {
    fn new(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        Self(Reader(BufReader::new(Box::new(reader))), Writer(BufWriter::new(Box::new(writer))))
    }

    fn plain(socket: TcpStream) -> Self {
        let (reader, writer) = socket.into_split();
        Self::new(reader, writer)
    }

    fn tls(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        Self::new(reader, writer)
    }
}

/// Keep-alive frees the connections of machines that lost power.
fn tune(socket: &TcpStream) -> io::Result<()> {
    rustix::net::sockopt::set_socket_keepalive(socket, true)?;
    rustix::net::sockopt::set_tcp_keepidle(socket, Duration::from_secs(60))?;
    socket.set_nodelay(true)
}

struct Header {
    id: u64,
    head_len: usize,
    payload_len: usize,
    reply_capacity: usize,
}

impl Reader {
    async fn header(&mut self) -> Result<Header, Error> {
        let id = self.0.read_u64_le().await?;
        let head_len = self.0.read_u32_le().await? as usize;
        let payload_len = self.0.read_u32_le().await? as usize;
        let reply_capacity = self.0.read_u32_le().await? as usize;
        check_sizes(head_len, MAX_HEAD_BYTES, payload_len, reply_capacity)?;
        Ok(Header { id, head_len, payload_len, reply_capacity })
    }

    async fn body(&mut self, header: &Header) -> Result<Message, Error> {
        let mut message = Message { head: vec![0; header.head_len], payload: None };
        self.0.read_exact(&mut message.head).await?;
        if header.payload_len > 0 {
            self.0.read_exact(message.payload.insert(Buffer::new(header.payload_len))).await?;
        }
        Ok(message)
    }
}

impl Writer {
    async fn frame(&mut self, id: u64, head: &[u8], payload: &[u8], reply_capacity: usize) -> io::Result<()> {
        let lengths = [head.len(), payload.len(), reply_capacity].map(|len| (len as u32).to_le_bytes());
        self.0
            .write_all_buf(&mut Buf::chain(
                Buf::chain(&id.to_le_bytes()[..], lengths.as_flattened()),
                Buf::chain(head, payload),
            ))
            .await
    }

    /// Sends queued requests or replies, flushing whenever the queue runs dry.
    async fn drain<T>(mut self, mut queue: mpsc::Receiver<(u64, Request, T)>) -> Result<(), Error> {
        while let Some((id, frame, _held)) = queue.recv().await {
            let payload = frame.payload.as_deref().map_or(&[][..], |payload| payload);
            let write = async {
                self.frame(id, &frame.head, payload, frame.reply_capacity).await?;
                if queue.is_empty() { self.0.flush().await } else { Ok(()) }
            };
            timeout(STALL_TIMEOUT, write).await.map_err(|_| Error::timed_out())??;
        }
        Ok(())
    }
}

#[async_trait]
impl Channel for Stream {
    async fn send(&mut self, bytes: Vec<u8>) -> Result<(), Error> {
        self.1.frame(0, &bytes, &[], 0).await?;
        Ok(self.1.0.flush().await?)
    }

    async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        let header = self.0.header().await?;
        if header.head_len > MAX_HANDSHAKE_BYTES || header.payload_len > 0 {
            return Err(Error::Protocol("the peer did not begin with a handshake".into()));
        }
        Ok(self.0.body(&header).await?.head)
    }
}

struct Client {
    /// Each call keeps the reply capacity that it asked for.
    calls: Arc<Calls<usize>>,
    queue: mpsc::Sender<(u64, Request, ())>,
}

impl Client {
    fn start(Stream(mut reader, writer): Stream) -> Self {
        let (queue, queued) = mpsc::channel(MAX_CALLS_PER_CONNECTION);
        let client = Self { calls: Arc::new(Calls::new()), queue };
        let calls = client.calls.clone();
        tokio::spawn(async move {
            let receive = async {
                loop {
                    let header = reader.header().await?;
                    let (caller, capacity) = calls.finish(header.id)?;
                    if header.payload_len > capacity {
                        return Err::<(), _>(Error::Protocol(
                            "the reply is larger than was asked for".into(),
                        ));
                    }
                    let _ = caller.send(reader.body(&header).await?);
                }
            };
            let outcome = tokio::select! {
                outcome = receive => outcome,
                outcome = writer.drain(queued) => outcome,
                () = calls.closed.cancelled() => Ok(()),
            };
            tracing::debug!(?outcome, "TCP connection ended");
            calls.closed.cancel();
        });
        client
    }
}

#[async_trait]
impl Connection for Client {
    async fn call(&self, request: Request) -> Result<Message, Error> {
        request.check(MAX_HEAD_BYTES)?;
        let place = self.queue.reserve().await.map_err(|_| Error::closed())?;
        let (id, reply) = self.calls.begin(request.reply_capacity);
        place.send((id, request, ()));
        reply.await
    }

    fn close(&self) {
        self.calls.closed.cancel();
    }

    fn is_closed(&self) -> bool {
        self.calls.closed.is_cancelled()
    }

    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }
}

async fn serve(socket: TcpStream, acceptor: Option<TlsAcceptor>, service: Service) -> Result<(), Error> {
    tune(&socket)?;
    let admit = async {
        let mut stream = match acceptor {
            Some(acceptor) => Stream::tls(acceptor.accept(socket).await?),
            None => Stream::plain(socket),
        };
        let peer = handshake::as_server(&mut stream, &service.key).await?;
        Ok::<_, Error>((stream, peer))
    };
    let (Stream(mut reader, writer), peer) =
        timeout(CONNECT_TIMEOUT, admit).await.map_err(|_| Error::timed_out())??;
    let (replies, queued) = mpsc::channel(MAX_CALLS_PER_CONNECTION);
    let gate = service.gate();
    let receive = async {
        loop {
            let header = reader.header().await?;
            if peer.expired() {
                return Err(Error::Refused("the token has expired".into()));
            }
            let mut pass = gate.admit(header.head_len + header.payload_len + header.reply_capacity).await;
            let body = timeout(STALL_TIMEOUT, reader.body(&header));
            let request = pass.transfer(body).await.map_err(|_| Error::timed_out())??;
            let handler = service.handler.clone();
            let replies = replies.clone();
            // Detached: a request that has begun runs to its end, whatever becomes of the connection.
            tokio::spawn(async move {
                let Message { head, payload } = pass.handle(handler.handle(peer, request)).await;
                let reply = Request { head, payload: payload.map(Arc::new), reply_capacity: 0 };
                // The writer drops this once the reply has gone.
                let (unsent, sent) = oneshot::channel::<()>();
                let send = async {
                    let _ = replies.send((header.id, reply, unsent)).await;
                    let _ = sent.await;
                };
                pass.transfer(send).await;
            });
        }
    };
    tokio::select! {
        outcome = receive => outcome,
        outcome = writer.drain(queued) => outcome,
    }
}

#[async_trait]
impl Transport for Tcp {
    async fn connect(
        &self,
        address: SocketAddr,
        credential: &Credential,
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
            handshake::as_client(&mut stream, credential).await?;
            Ok(Arc::new(Client::start(stream)) as Arc<dyn Connection>)
        };
        timeout(CONNECT_TIMEOUT, connect).await.map_err(|_| Error::timed_out())?
    }

    async fn listen(&self, address: SocketAddr, service: Service) -> Result<Listener, Error> {
        let listener = TcpListener::bind(address).await?;
        let address = listener.local_addr()?;
        let acceptor = self.acceptor.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                match listener.accept().await {
                    Ok((socket, peer)) => {
                        let serving = serve(socket, acceptor.clone(), service.clone());
                        connections.spawn(async move { crate::log_end(peer, serving.await) });
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                }
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Listener { address, _task: AbortOnDropHandle::new(task) })
    }
}
