//! A web server for the faults that a real one cannot be made to have.

use std::{
    io,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

/// The request's first line, and then its body.
fn read_request(stream: &TcpStream) -> io::Result<String> {
    let mut reader = BufReader::new(stream);
    let mut request = String::new();
    reader.read_line(&mut request)?;
    let mut length = 0;
    for header in reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        if let Some(value) = header.to_lowercase().strip_prefix("content-length: ") {
            length = value.parse().unwrap();
        }
    }
    reader.take(length).read_to_string(&mut request)?;
    Ok(request)
}

impl Server {
    /// It gives every request the same answer.
    pub fn answering(status: u16, body: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let log = requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                log.lock().unwrap().extend(read_request(&stream));
                let head =
                    format!("HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}", body.len());
                let _ = write!(stream, "{head}\r\n\r\n{body}");
            }
        });
        Self { url, requests }
    }

    /// Whether a request since the last call had this text.
    pub fn has_received(&self, text: &str) -> bool {
        self.requests.lock().unwrap().drain(..).any(|request| request.contains(text))
    }
}
