//! A hub on the loopback interface, with the one repository `org/repo`.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::json;

pub(super) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    /// The connection closes halfway through a file.
    CutShort,
    /// A file's headers are right, but asking for its content gives an error page.
    ErrorPage,
}

#[derive(Default)]
pub(super) struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// Makes the repository gated: anyone may list it, but its files need this token.
    pub token: Option<&'static str>,
    pub fault: Option<Fault>,
    /// Answers every request with a refusal.
    pub closed: bool,
    pub requests: usize,
    /// The files whose content was asked for.
    pub downloads: Vec<String>,
}

pub(super) struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    /// Each file holds its own name.
    pub(super) fn with_files(names: &[&str]) -> Self {
        let files = names.iter().map(|name| (name.to_string(), name.as_bytes().to_vec())).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: state.clone() };
        thread::spawn(move || listener.incoming().for_each(|stream| _ = stream.and_then(|it| serve(&it, &state))));
        hub
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let head: Vec<_> = BufReader::new(stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let Some((method, rest)) = head.first().and_then(|line| line.split_once(' ')) else { return Ok(()) };
    let path = rest.trim_end_matches(" HTTP/1.1");
    let mut state = state.lock().unwrap();
    state.requests += 1;
    let is_allowed = state.token.is_none_or(|token| head.contains(&format!("authorization: Bearer {token}")));
    let name = path.strip_prefix(&format!("/org/repo/resolve/{COMMIT}/")).unwrap_or_default();

    let (status, headers, mut body) = match state.files.get(name) {
        _ if state.closed => (403, String::new(), Vec::new()),
        _ if path == "/api/models/org/repo" => {
            let siblings: Vec<_> = state.files.keys().map(|name| json!({ "rfilename": name })).collect();
            (200, String::new(), json!({ "id": "org/repo", "sha": COMMIT, "siblings": siblings }).to_string().into())
        }
        None => (404, String::new(), Vec::new()),
        Some(_) if !is_allowed => (401, "x-error-code: GatedRepo\r\n".into(), Vec::new()),
        Some(_) if method == "GET" && matches!(state.fault, Some(Fault::ErrorPage)) => {
            (404, String::new(), b"<html>This page is longer than any file</html>".into())
        }
        Some(content) => (200, format!("x-repo-commit: {COMMIT}\r\netag: \"{}\"\r\n", etag(content)), content.clone()),
    };
    let length = body.len();
    if method == "HEAD" {
        body.clear();
    } else if !name.is_empty() {
        state.downloads.push(name.into());
        if matches!(state.fault, Some(Fault::CutShort)) {
            body.truncate(length / 2);
        }
    }
    write!(stream, "HTTP/1.1 {status} \r\n{headers}content-length: {length}\r\nconnection: close\r\n\r\n")?;
    stream.write_all(&body)
}

pub(super) fn etag(content: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
