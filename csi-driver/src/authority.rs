//! The kubelet's plugin watcher sends the socket's path as the HTTP/2 `:authority`, and the `h2` crate
//! resets any request whose authority is not a host name. So each connection passes through a relay that
//! replaces it. Header blocks share a compression table, so all of them are decoded and written again.

use std::io;

use loona_hpack::{Decoder, Encoder};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::UnixStream,
};

const PREFACE_BYTES: usize = 24;
/// HTTP/2's default, which the server does not raise.
const MAX_FRAME_BYTES: usize = 16 << 10;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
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

async fn rewrite(mut client: impl AsyncRead + Unpin, mut server: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut preface = [0; PREFACE_BYTES];
    client.read_exact(&mut preface).await?;
    server.write_all(&preface).await?;
    let mut decoder = Decoder::new();
    let mut encoder = Encoder::new();
    let mut block = Vec::new();
    let mut end_stream = 0;
    loop {
        let mut header = [0; 9];
        client.read_exact(&mut header).await?;
        let [a, b, c, kind, flags, ..] = header;
        let len = u32::from_be_bytes([0, a, b, c]) as usize;
        if block.len() + len > MAX_FRAME_BYTES {
            return Err(malformed());
        }
        let mut payload = vec![0; len];
        client.read_exact(&mut payload).await?;
        if kind == HEADERS {
            let padding = if flags & PADDED == 0 { 0 } else { *payload.first().ok_or_else(malformed)? };
            let start = usize::from(flags & PADDED != 0) + if flags & PRIORITY == 0 { 0 } else { 5 };
            block = payload.get(start..len.saturating_sub(padding.into())).ok_or_else(malformed)?.to_vec();
            end_stream = flags & END_STREAM;
        } else if kind == CONTINUATION {
            block.extend(&payload);
        }
        if kind == HEADERS || kind == CONTINUATION {
            if flags & END_HEADERS == 0 {
                continue;
            }
            let fields = decoder.decode(&std::mem::take(&mut block)).map_err(|_| malformed())?;
            payload = encoder.encode(fields.iter().map(|(name, value)| {
                (&name[..], if name == b":authority" { b"localhost" } else { &value[..] })
            }));
            header[..3].copy_from_slice(&(payload.len() as u32).to_be_bytes()[1..]);
            header[3] = HEADERS;
            header[4] = END_HEADERS | end_stream;
        }
        server.write_all(&[&header[..], &payload].concat()).await?;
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
