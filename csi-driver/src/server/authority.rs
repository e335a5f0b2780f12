//! A relay that makes the kubelet's requests acceptable to the gRPC server.
//!
//! The kubelet's plugin watcher sends the socket's path as the HTTP/2 `:authority`, and the `h2` crate resets any request
//! whose authority is not a host name. So each connection passes through a relay that replaces it. Header blocks share a
//! compression table, so all of them are decoded and written again.

use std::io;

use loona_hpack::{Decoder, Encoder};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::UnixStream,
};

const PREFACE_BYTES: usize = 24;
/// HTTP/2's default, which the server does not raise.
const MAX_FRAME_BYTES: usize = 16 << 10;
const FRAME_HEADER_BYTES: usize = 9;
const PRIORITY_BYTES: usize = 5;

// Kinds of frame.
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;

// Flags.
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;
const PRIORITY: u8 = 0x20;

/// Returns the stream for the server to use in place of the client's.
pub fn relay(client: UnixStream) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let (from_client, mut to_client) = client.into_split();
    let (mut from_server, to_server) = ours.into_split();
    tokio::spawn(rewrite(from_client, to_server));
    tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
    Ok(theirs)
}

fn malformed() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

/// Passes the client's frames on, with each header block as one rewritten frame. It returns when either side fails.
async fn rewrite(mut client: impl AsyncRead + Unpin, mut server: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut preface = [0; PREFACE_BYTES];
    client.read_exact(&mut preface).await?;
    server.write_all(&preface).await?;

    let mut decoder = Decoder::new();
    let mut encoder = Encoder::new();
    // The header block that is being gathered, and the END_STREAM flag of its first frame.
    let mut block = Vec::new();
    let mut end_stream = 0;
    loop {
        let frame = Frame::read(&mut client, MAX_FRAME_BYTES - block.len()).await?;
        match frame.kind {
            HEADERS => {
                block = frame.header_fragment().ok_or_else(malformed)?.to_vec();
                end_stream = frame.flags & END_STREAM;
            }
            CONTINUATION => block.extend(&frame.payload),
            _ => {
                server.write_all(&frame.encode()).await?;
                continue;
            }
        }

        if frame.has(END_HEADERS) {
            let payload = replace_authority(&std::mem::take(&mut block), &mut decoder, &mut encoder)?;
            let headers =
                Frame { kind: HEADERS, flags: END_HEADERS | end_stream, stream: frame.stream, payload };
            server.write_all(&headers.encode()).await?;
        }
    }
}

fn replace_authority(block: &[u8], decoder: &mut Decoder, encoder: &mut Encoder) -> io::Result<Vec<u8>> {
    let mut fields = decoder.decode(block).map_err(|_| malformed())?;
    for (name, value) in &mut fields {
        if name == b":authority" {
            *value = b"localhost".to_vec();
        }
    }
    Ok(encoder.encode(fields.iter().map(|(name, value)| (&name[..], &value[..]))))
}

/// An HTTP/2 frame.
struct Frame {
    kind: u8,
    flags: u8,
    stream: [u8; 4],
    payload: Vec<u8>,
}

impl Frame {
    async fn read(client: &mut (impl AsyncRead + Unpin), max_bytes: usize) -> io::Result<Self> {
        let mut header = [0; FRAME_HEADER_BYTES];
        client.read_exact(&mut header).await?;
        let [high, middle, low, kind, flags, stream @ ..] = header;
        let len = u32::from_be_bytes([0, high, middle, low]) as usize;
        if len > max_bytes {
            return Err(malformed());
        }

        let mut payload = vec![0; len];
        client.read_exact(&mut payload).await?;
        Ok(Self { kind, flags, stream, payload })
    }

    fn encode(&self) -> Vec<u8> {
        let [_, high, middle, low] = (self.payload.len() as u32).to_be_bytes();
        [&[high, middle, low, self.kind, self.flags][..], &self.stream, &self.payload].concat()
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The payload of a HEADERS frame without its padding and priority, or `None` if it is too short for those.
    fn header_fragment(&self) -> Option<&[u8]> {
        let mut fragment = &self.payload[..];
        if self.has(PADDED) {
            let (&padding, rest) = fragment.split_first()?;
            fragment = &rest[..rest.len().checked_sub(padding.into())?];
        }
        if self.has(PRIORITY) {
            fragment = fragment.get(PRIORITY_BYTES..)?;
        }
        Some(fragment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, 1], payload].concat()
    }

    #[tokio::test]
    async fn a_path_for_an_authority_is_replaced_and_nothing_else_is() {
        let fields = |authority: &'static [u8]| [(&b":authority"[..], authority), (b":path", b"/a.B/C")];
        let sent = Encoder::new().encode(fields(b"%2Fvar%2Freg.sock"));
        let expected = Encoder::new().encode(fields(b"localhost"));
        let preface = vec![b'P'; PREFACE_BYTES];
        let data = frame(0, END_STREAM, b"body");
        let first = frame(HEADERS, PADDED, &[&[2], &sent[..4], &[0, 0]].concat());
        let input = [&preface[..], &first, &frame(CONTINUATION, END_HEADERS, &sent[4..]), &data].concat();
        let mut output = Vec::new();
        assert_eq!(rewrite(&input[..], &mut output).await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        assert_eq!(output, [preface, frame(HEADERS, END_HEADERS, &expected), data].concat());
    }
}
