//! Frames on a byte stream.
//!
//! A frame is a 20-byte header, the head and the payload. The header has the call's id, the lengths of the head and
//! the payload, and the reply's capacity, all little-endian.

use std::{future::poll_fn, io, pin::Pin, task::ready, time::Duration};

use async_trait::async_trait;
use bytes::Buf;
use futures::FutureExt;
use millrace_core::{buffer::Buffer, shared::Landing};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter, ReadBuf},
    net::TcpStream,
    sync::{Mutex, mpsc},
    time::timeout,
};

use super::MAX_HEAD_BYTES;
use crate::{
    Error, Message, Request,
    handshake::{Channel, MAX_HANDSHAKE_BYTES},
    message::check_sizes,
};

/// How many frames may wait for a connection's writer.
pub const MAX_QUEUED_FRAMES: usize = 1024;
/// How long a peer may stall in the middle of a frame. It is then cut off, so that it cannot pin the server's buffers.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(20);
/// The longest head that is sent without queueing. It must fit in the writer's buffer, with a header.
const MAX_UNQUEUED_BYTES: usize = 4096;
/// Small frames share a system call up to this size, when they are written and when they are read.
const BUFFER_BYTES: usize = 32 << 10;

pub struct Reader(BufReader<Box<dyn AsyncRead + Send + Unpin>>);
pub struct Writer {
    buffered: BufWriter<Box<dyn AsyncWrite + Send + Unpin>>,
    /// It stays set if a frame is given up part of the way through. Whatever followed would be read as its payload.
    is_within_frame: bool,
}

/// Both directions of a connection, plain or inside TLS.
pub struct Stream {
    pub reader: Reader,
    pub writer: Writer,
}

impl Stream {
    fn new(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        Self {
            reader: Reader(BufReader::with_capacity(BUFFER_BYTES, Box::new(reader))),
            writer: Writer {
                buffered: BufWriter::with_capacity(BUFFER_BYTES, Box::new(writer)),
                is_within_frame: false,
            },
        }
    }

    pub fn plain(socket: TcpStream) -> Self {
        let (reader, writer) = socket.into_split();
        Self::new(reader, writer)
    }

    pub fn tls(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        Self::new(reader, writer)
    }
}

/// Sets a socket to send at once, and to keep alive, which frees the connections of machines that lost power.
pub fn tune(socket: &TcpStream) -> io::Result<()> {
    rustix::net::sockopt::set_socket_keepalive(socket, true)?;
    rustix::net::sockopt::set_tcp_keepidle(socket, Duration::from_secs(60))?;
    socket.set_nodelay(true)
}

/// How far [`Writer::send_now`] got.
pub enum Sent {
    Nothing,
    /// The frame is whole in the writer's buffer, and still needs a flush.
    Buffered,
    All,
}

pub struct Header {
    pub id: u64,
    pub head_len: usize,
    pub payload_len: usize,
    pub reply_capacity: usize,
}

/// A request or a reply that is waiting for the writer.
pub struct Queued<T> {
    pub id: u64,
    /// What to send, or `None` if it is in the writer's buffer already. A reply has no `reply_capacity`.
    pub frame: Option<Request>,
    /// Dropped once the frame has been written, or never will be.
    pub until_sent: T,
}

impl Reader {
    /// Reads the next header, and checks its sizes.
    pub async fn header(&mut self) -> Result<Header, Error> {
        let id = self.0.read_u64_le().await?;
        let head_len = self.0.read_u32_le().await? as usize;
        let payload_len = self.0.read_u32_le().await? as usize;
        let reply_capacity = self.0.read_u32_le().await? as usize;
        check_sizes(head_len, MAX_HEAD_BYTES, payload_len, reply_capacity)?;
        Ok(Header { id, head_len, payload_len, reply_capacity })
    }

    pub async fn body(&mut self, header: &Header) -> Result<Message, Error> {
        let mut message = Message { head: vec![0; header.head_len], payload: None };
        self.0.read_exact(&mut message.head).await?;
        if header.payload_len > 0 {
            self.0.read_exact(message.payload.insert(Buffer::new(header.payload_len))).await?;
        }
        Ok(message)
    }

    /// Reads a body whose payload goes to `landing`. If that is closed meanwhile, the rest of the payload is dropped.
    pub async fn body_into(&mut self, header: &Header, landing: &Landing) -> Result<Message, Error> {
        let message = self.body(&Header { payload_len: 0, ..*header }).await?;
        let mut done = 0;
        while done < header.payload_len {
            let read = poll_fn(|context| {
                let polled = landing.write(|bytes| {
                    let mut rest = ReadBuf::new(&mut bytes[done..]);
                    ready!(Pin::new(&mut self.0).poll_read(context, &mut rest))?;
                    io::Result::Ok(Some(rest.filled().len())).into()
                });
                polled.unwrap_or(Ok(None).into())
            });
            match read.await? {
                Some(0) => return Err(Error::closed()),
                Some(count) => done += count,
                None => {
                    self.0.read_exact(&mut Buffer::new(header.payload_len - done)).await?;
                    return Ok(message);
                }
            }
        }
        landing.note_filled();
        Ok(message)
    }
}

impl Writer {
    async fn frame(&mut self, id: u64, head: &[u8], payload: &[u8], reply_capacity: usize) -> io::Result<()> {
        let lengths = [head.len(), payload.len(), reply_capacity].map(|len| (len as u32).to_le_bytes());
        let id = id.to_le_bytes();
        let header = Buf::chain(&id[..], lengths.as_flattened());
        self.is_within_frame = true;
        self.buffered.write_all_buf(&mut Buf::chain(header, Buf::chain(head, payload))).await?;
        self.is_within_frame = false;
        Ok(())
    }

    /// Sends a small request with no wait. It never leaves part of a frame behind, since the whole is first copied into
    /// the empty buffer. An error is left for the next flush to find.
    pub fn send_now(&mut self, id: u64, request: &Request) -> Sent {
        let is_busy = self.is_within_frame || !self.buffered.buffer().is_empty();
        if is_busy || request.payload.is_some() || request.head.len() > MAX_UNQUEUED_BYTES {
            return Sent::Nothing;
        }
        let buffered = self.frame(id, &request.head, &[], request.reply_capacity).now_or_never();
        assert!(matches!(buffered, Some(Ok(()))), "a frame that fits in the buffer needs no I/O");
        match self.buffered.flush().now_or_never() {
            Some(Ok(())) => Sent::All,
            Some(Err(_)) | None => Sent::Buffered,
        }
    }

    /// Sends queued requests or replies, flushing whenever the queue runs dry.
    pub async fn send_all<T>(
        writer: &Mutex<Self>,
        mut queue: mpsc::Receiver<Queued<T>>,
    ) -> Result<(), Error> {
        while let Some(Queued { id, frame, until_sent: _until_sent }) = queue.recv().await {
            let mut writer = writer.lock().await;
            let write = async {
                if let Some(frame) = &frame {
                    let payload = frame.payload.as_deref().map_or(&[][..], |payload| payload);
                    writer.frame(id, &frame.head, payload, frame.reply_capacity).await?;
                }
                if queue.is_empty() { writer.buffered.flush().await } else { Ok(()) }
            };
            timeout(STALL_TIMEOUT, write).await.map_err(|_| Error::timed_out())??;
        }
        Ok(())
    }
}

#[async_trait]
impl Channel for Stream {
    async fn send(&mut self, bytes: Vec<u8>) -> Result<(), Error> {
        self.writer.frame(0, &bytes, &[], 0).await?;
        Ok(self.writer.buffered.flush().await?)
    }

    async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        let header = self.reader.header().await?;
        if header.head_len > MAX_HANDSHAKE_BYTES || header.payload_len > 0 {
            return Err(Error::Protocol("the peer did not begin with a handshake".into()));
        }
        Ok(self.reader.body(&header).await?.head)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_frame_that_is_sent_at_once_arrives_whole_even_if_the_socket_takes_only_part() {
        let (near, far) = tokio::io::duplex(100);
        let mut writer = Stream::tls(near).writer;
        let mut reader = Stream::tls(far).reader;
        let request = |len| Request { head: vec![7; len], ..Request::default() };
        assert!(matches!(writer.send_now(1, &request(MAX_UNQUEUED_BYTES + 1)), Sent::Nothing));
        assert!(matches!(writer.send_now(2, &request(10)), Sent::All));
        assert!(matches!(writer.send_now(3, &request(MAX_UNQUEUED_BYTES)), Sent::Buffered));
        assert!(matches!(writer.send_now(4, &request(10)), Sent::Nothing));

        let (queue, queued) = mpsc::channel(2);
        queue.try_send(Queued { id: 3, frame: None, until_sent: () }).unwrap();
        tokio::spawn(async move { Writer::send_all(&writer.into(), queued).await });
        for (id, len) in [(2, 10), (3, MAX_UNQUEUED_BYTES)] {
            let header = reader.header().await.unwrap();
            assert_eq!((header.id, reader.body(&header).await.unwrap().head), (id, vec![7; len]));
        }
    }

    #[tokio::test]
    async fn a_payload_stops_landing_when_its_caller_gives_up_and_the_next_frame_is_whole() {
        let (near, far) = tokio::io::duplex(100_000);
        let mut writer = Stream::tls(near).writer;
        let mut reader = Stream::tls(far).reader;
        let span = millrace_core::shared::Span::private(1 << 20);
        let landing = Landing::new(span.clone());
        let payload = vec![7; span.len()];

        let mut sending = std::pin::pin!(async {
            writer.frame(1, &[], &payload, 0).await.unwrap();
            writer.frame(2, b"next", &[], 0).await.unwrap();
            writer.buffered.flush().await.unwrap();
        });
        assert!((&mut sending).now_or_never().is_none());
        let mut receiving = std::pin::pin!(async {
            let header = reader.header().await.unwrap();
            reader.body_into(&header, &landing).await.unwrap();
            let header = reader.header().await.unwrap();
            reader.body(&header).await.unwrap().head
        });
        assert!((&mut receiving).now_or_never().is_none());
        assert_eq!(span.read(|bytes| bytes[0]), 7);

        landing.close();
        span.write(|bytes| bytes.fill(0));
        assert_eq!(tokio::join!(sending, receiving).1, b"next");
        assert!(!landing.is_filled() && span.read(|bytes| !bytes.contains(&7)));
    }

    #[tokio::test]
    async fn nothing_is_sent_at_once_after_a_frame_that_was_given_up() {
        let (near, _far) = tokio::io::duplex(100);
        let mut writer = Stream::tls(near).writer;
        assert!(writer.frame(1, &[], &[7; 2 * BUFFER_BYTES], 0).now_or_never().is_none());
        assert!(matches!(writer.send_now(2, &Request::default()), Sent::Nothing));
    }
}
