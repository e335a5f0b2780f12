//! A server's end of its TCP connections. Each connection is a task, and so is each request.

use std::{sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use super::stream::{MAX_QUEUED_FRAMES, Queued, Reader, STALL_TIMEOUT, Stream, Writer, tune};
use crate::{
    Error, Message, Request, Service,
    connection::CONNECT_TIMEOUT,
    error::log_end,
    handshake::{self, Peer},
};

/// The pause after a failure to accept, such as for want of file descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// A connection's queue of replies. Each has a sender, whose drop tells the request's task that the reply has gone.
type Replies = mpsc::Sender<Queued<oneshot::Sender<()>>>;

/// Accepts and serves connections. Dropping the future closes them all.
pub async fn accept_all(listener: TcpListener, acceptor: Option<TlsAcceptor>, service: Service) {
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((socket, peer)) => {
                let serving = serve(socket, acceptor.clone(), service.clone());
                connections.spawn(async move { log_end(peer, serving.await) });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
        while connections.try_join_next().is_some() {}
    }
}

async fn serve(socket: TcpStream, acceptor: Option<TlsAcceptor>, service: Service) -> Result<(), Error> {
    tune(&socket)?;
    let authenticate = async {
        let mut stream = match acceptor {
            Some(acceptor) => Stream::tls(acceptor.accept(socket).await?),
            None => Stream::plain(socket),
        };
        let peer = handshake::as_server(&mut stream, &service.key).await?;
        Ok::<_, Error>((stream, peer))
    };
    let (Stream { mut reader, writer }, peer) =
        timeout(CONNECT_TIMEOUT, authenticate).await.map_err(|_| Error::timed_out())??;

    let (replies, queued) = mpsc::channel(MAX_QUEUED_FRAMES);
    let writer = writer.into();
    tokio::select! {
        outcome = receive_requests(&mut reader, peer, &service, &replies) => outcome,
        outcome = Writer::send_all(&writer, queued) => outcome,
    }
}

/// Starts a task for each request, until the connection fails. A request's body is not read until it is admitted.
async fn receive_requests(
    reader: &mut Reader,
    Peer { permissions: peer, route }: Peer,
    service: &Service,
    replies: &Replies,
) -> Result<(), Error> {
    let gate = service.gate(route);
    loop {
        let header = reader.header().await?;
        if peer.expired() {
            return Err(Error::token_expired());
        }
        let mut pass = gate.admit(header.head_len + header.payload_len + header.reply_capacity).await;
        let body = timeout(STALL_TIMEOUT, reader.body(&header));
        let request = pass.transfer(body).await.map_err(|_| Error::timed_out())??;

        let handler = service.handler.clone();
        let replies = replies.clone();
        // The task is detached: a request that has begun runs to its end, whatever becomes of the connection.
        tokio::spawn(async move {
            let reply = pass.handle(handler.handle(peer, request)).await;
            pass.transfer(send_reply(&replies, header.id, reply)).await;
        });
    }
}

/// Queues a reply, and waits until it has been written or the connection has ended.
async fn send_reply(replies: &Replies, id: u64, Message { head, payload }: Message) {
    let frame = Request { head, payload: payload.map(Arc::new), ..Request::default() };
    let (until_sent, sent) = oneshot::channel();
    let _ = replies.send(Queued { id, frame: Some(frame), until_sent }).await;
    let _ = sent.await;
}
