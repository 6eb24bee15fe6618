//! A hub on the loopback interface, with the one repository `org/repo`.
//!
//! It follows the hub's documentation: a small file has Git's hash for its ETag; a large one is a redirect to a store
//! at another address, with its SHA-256 and size in `X-Linked-*`; both take ranges; `X-Error-Code` explains a refusal.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::download::hex;

pub(super) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// The hub refuses any request that carries it.
pub(super) const EXPIRED_TOKEN: &str = "stale-secret";

/// What can go wrong when a file's content is asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    /// The connection closes halfway.
    CutShort,
    /// The connection goes silent halfway, and stays open.
    Stall,
    /// The whole file comes, whatever range was asked for.
    IgnoreRange,
    /// One bit is wrong.
    Corrupt,
    /// A page comes in its place, with this status.
    Page(u16),
}

#[derive(Default)]
pub(super) struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// Makes the repository gated: anyone may list it, but its files need this token.
    pub token: Option<&'static str>,
    /// One for each of the next requests for content.
    pub faults: VecDeque<Fault>,
    /// Answers every request with this status.
    pub closed: Option<u16>,
    /// Until that time, answers every request with 429 and this header.
    pub busy: Option<(Instant, String)>,
    /// Stands for `COMMIT`, once the repository has moved on.
    pub newer_commit: Option<&'static str>,
    /// Stands for the size of every large file.
    pub claimed_size: Option<usize>,
    pub requests: usize,
    /// The bytes of content that were asked for.
    pub bytes_asked: usize,
    /// The files whose content was asked for, and from which byte.
    pub downloads: Vec<(String, usize)>,
    pub store_saw_a_token: bool,
    stalled: Vec<TcpStream>,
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
        let store = listen(&state, State::answer_as_store);
        let endpoint = listen(&state, move |state, request| state.answer_as_hub(request, &store));
        Self { endpoint, state }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

pub(super) fn etag(name: &str, content: &[u8]) -> String {
    match is_large(name) {
        true => hex(&Sha256::digest(content)),
        false => hex(&Sha1::digest([format!("blob {}\0", content.len()).as_bytes(), content].concat())),
    }
}

fn is_large(name: &str) -> bool {
    name.ends_with(".gguf") || name.ends_with(".safetensors")
}

/// The request line, then the headers.
struct Request(Vec<String>);

impl Request {
    fn is_head(&self) -> bool {
        self.0[0].starts_with("HEAD")
    }

    fn path(&self) -> &str {
        self.0[0].split(' ').nth(1).unwrap()
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.0.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

#[derive(Default)]
struct Answer {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
    fault: Option<Fault>,
}

fn refusal(status: u16, code: &str) -> Answer {
    Answer { status, headers: vec![format!("x-error-code: {code}")], ..Answer::default() }
}

fn page(status: u16) -> Answer {
    Answer {
        status,
        body: b"<html>This page is longer than any file of these tests</html>".into(),
        ..Answer::default()
    }
}

impl State {
    fn answer_as_hub(&mut self, request: &Request, store: &str) -> Answer {
        self.requests += 1;
        if let Some(status) = self.closed {
            return page(status);
        }
        if let Some((_, header)) = self.busy.as_ref().filter(|(until, _)| Instant::now() < *until) {
            return Answer { status: 429, headers: vec![header.clone()], ..Answer::default() };
        }
        let sent_token = request.header("authorization").and_then(|value| value.strip_prefix("Bearer "));
        if sent_token == Some(EXPIRED_TOKEN) {
            return page(401);
        }
        let (path, commit) = (request.path(), self.newer_commit.unwrap_or(COMMIT));
        if path.contains("/org/old-name") {
            let location = format!("location: {}", path.replace("old-name", "repo"));
            return Answer { status: 307, headers: vec![location], ..Answer::default() };
        }
        if path == "/api/models/org/repo" {
            let siblings: Vec<_> = self.files.keys().map(|name| json!({ "rfilename": name })).collect();
            let body = json!({ "id": "org/repo", "sha": commit, "siblings": siblings }).to_string().into();
            return Answer { status: 200, body, ..Answer::default() };
        }
        let Some(name) = path.strip_prefix(&format!("/org/repo/resolve/{commit}/")) else {
            return refusal(if sent_token.is_some() { 404 } else { 401 }, "RepoNotFound");
        };
        if self.token.is_some() && self.token != sent_token {
            return refusal(if sent_token.is_some() { 403 } else { 401 }, "GatedRepo");
        }
        let Some(content) = self.files.get(name) else { return refusal(404, "EntryNotFound") };
        let (etag, size) = (etag(name, content), self.claimed_size.unwrap_or(content.len()));
        if !is_large(name) {
            return self.content(request, name, &etag);
        }
        let headers = [
            format!("location: {store}/{name}"),
            format!("x-linked-etag: \"{etag}\""),
            format!("x-linked-size: {size}"),
        ];
        Answer { status: 302, headers: headers.into(), ..Answer::default() }
    }

    fn answer_as_store(&mut self, request: &Request) -> Answer {
        self.store_saw_a_token |= request.header("authorization").is_some();
        self.content(request, &request.path()[1..], &"0".repeat(64))
    }

    fn content(&mut self, request: &Request, name: &str, etag: &str) -> Answer {
        let (headers, body) = (vec![format!("etag: \"{etag}\"")], self.files[name].clone());
        let mut answer = Answer { status: 200, headers, body, fault: None };
        if request.is_head() {
            return answer;
        }
        let (first, last) = request.header("range").unwrap().trim_start_matches("bytes=").split_once('-').unwrap();
        let [first, last] = [first, last].map(|number| number.parse::<usize>().unwrap());
        self.downloads.push((name.into(), first));
        self.bytes_asked += last + 1 - first;
        answer.fault = self.faults.pop_front();
        match answer.fault {
            Some(Fault::IgnoreRange) => return answer,
            Some(Fault::Page(status)) => return page(status),
            Some(Fault::Corrupt) => answer.body[last] ^= 1,
            _ => {}
        }
        answer.headers.push(format!("content-range: bytes {first}-{last}/{}", answer.body.len()));
        Answer { status: 206, body: answer.body[first..=last].into(), ..answer }
    }
}

/// Returns the server's URL.
fn listen(state: &Arc<Mutex<State>>, answer: impl Fn(&mut State, &Request) -> Answer + Send + 'static) -> String {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (url, state) = (format!("http://{}", listener.local_addr().unwrap()), state.clone());
    let serve = move |mut stream: TcpStream| -> io::Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let request = Request(lines.collect());
        if request.0.is_empty() {
            return Ok(());
        }
        let mut state = state.lock().unwrap();
        let Answer { status, headers, body, fault } = answer(&mut state, &request);
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        write!(stream, "HTTP/1.1 {status} \r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n", body.len())?;
        let sent = match fault {
            _ if request.is_head() => 0,
            Some(Fault::CutShort | Fault::Stall) => body.len() / 2,
            _ => body.len(),
        };
        stream.write_all(&body[..sent])?;
        state.stalled.extend((fault == Some(Fault::Stall)).then_some(stream));
        Ok(())
    };
    thread::spawn(move || listener.incoming().for_each(|stream| _ = stream.and_then(&serve)));
    url
}
