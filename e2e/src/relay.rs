//! A TCP relay that counts what a real server sends, and can hold that or an upload up.

use std::{
    io,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

pub struct Relay {
    pub address: String,
    sent: Arc<AtomicU64>,
    allowed: Arc<AtomicU64>,
    /// How much a client may send on one connection.
    upload_limit: Arc<AtomicU64>,
}

impl Relay {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = server.to_owned();
        let relay = Self {
            address: listener.local_addr().unwrap().to_string(),
            sent: Arc::default(),
            allowed: Arc::new(u64::MAX.into()),
            upload_limit: Arc::new(u64::MAX.into()),
        };
        let sent = relay.sent.clone();
        let allowed = relay.allowed.clone();
        let upload_limit = relay.upload_limit.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let [client, upstream] = [client, TcpStream::connect(&server).unwrap()].map(Arc::new);
                let sent = sent.clone();
                let allowed = allowed.clone();
                let from = client.clone();
                let to = upstream.clone();
                let limit = upload_limit.load(Relaxed);
                thread::spawn(move || {
                    let _ = io::copy(&mut (&*from).take(limit), &mut &*to);
                    let _ = io::copy(&mut &*from, &mut io::sink());
                    to.shutdown(Shutdown::Both)
                });
                thread::spawn(move || {
                    let mut buffer = vec![0; 1 << 18];
                    while let Ok(len @ 1..) = (&*upstream).read(&mut buffer) {
                        while sent.load(Relaxed) >= allowed.load(Relaxed) {
                            thread::sleep(Duration::from_millis(10));
                        }
                        if (&*client).write_all(&buffer[..len]).is_err() {
                            break;
                        }
                        sent.fetch_add(len as u64, Relaxed);
                    }
                    client.shutdown(Shutdown::Both)
                });
            }
        });
        relay
    }

    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    /// On later connections, the server gets no more than this, and so never answers a larger request.
    pub fn stall_uploads_over(&self, bytes: u64) {
        self.upload_limit.store(bytes, Relaxed);
    }

    pub fn allow(&self, total_bytes: u64) {
        self.allowed.store(total_bytes, Relaxed);
    }
}
