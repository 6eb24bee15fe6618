//! Starts `emberline serve`, and talks to it over loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;
use std::sync::{Mutex, mpsc};

use serde_json::Value;

use crate::support::Call;

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT_PATH: &str = "/v1/completions";

pub struct Server {
    pub child: Child,
    pub address: String,
    log: Mutex<mpsc::Receiver<String>>,
}

pub struct Response {
    pub status: u16,
    /// In lower case.
    pub headers: String,
    body: BufReader<TcpStream>,
}

impl Server {
    pub fn start(call: Call) -> Self {
        let mut child = call.flag("--port", "0").command.spawn().unwrap();
        let (lines, (sender, log)) = (BufReader::new(child.stderr.take().unwrap()).lines(), mpsc::channel());
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut server = Self { child, address: String::new(), log: Mutex::new(log) };
        server.address = server.logged("serving ").split('/').nth(2).unwrap().into();
        server
    }

    /// Waits for the next line of the log that holds `text`.
    pub fn logged(&self, text: &str) -> String {
        self.log.lock().unwrap().iter().find(|line| line.contains(text)).expect("the server has ended")
    }

    /// HTTP/1.0 has no chunks to decode. `headers` are whole lines.
    pub fn write(&self, request: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let request = format!("{request} HTTP/1.0\r\n{headers}content-length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    pub fn send(&self, request: &str, headers: &str, body: &str) -> Response {
        let (mut body, mut head) = (BufReader::new(self.write(request, headers, body)), String::new());
        while body.read_line(&mut head).unwrap() > "\r\n".len() {}
        Response { status: head.split(' ').nth(1).unwrap().parse().unwrap(), headers: head.to_lowercase(), body }
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        self.send(&format!("POST {path}"), "content-type: application/json\r\n", &body.to_string())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Response {
    #[track_caller]
    pub fn json(mut self, status: u16) -> Value {
        let mut text = String::new();
        self.body.read_to_string(&mut text).unwrap();
        assert_eq!(self.status, status, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// Checks for an error in OpenAI's shape, whose message holds `cause`.
    #[track_caller]
    pub fn fails(self, status: u16, cause: &str) -> Value {
        let error = self.json(status)["error"].take();
        assert!(error["message"].as_str().unwrap().contains(cause), "no {cause:?} in {error}");
        assert!(error["type"].is_string() && error["code"].is_string() && error.get("param").is_some(), "{error}");
        error
    }

    /// The chunks of a stream, as they come. It must end with `[DONE]`.
    pub fn chunks(self) -> impl Iterator<Item = Value> {
        assert!(self.status == 200 && self.headers.contains("text/event-stream"), "{}", self.headers);
        let mut data = self.body.lines().filter_map(|line| Some(line.unwrap().strip_prefix("data: ")?.to_owned()));
        std::iter::from_fn(move || {
            let data = data.next().expect("the stream was cut");
            (data != "[DONE]").then(|| serde_json::from_str(&data).unwrap())
        })
    }
}

/// The strings at a JSON pointer in each chunk's first choice, end to end.
pub fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk["choices"][0].pointer(pointer)?.as_str()).collect()
}

pub fn with(body: &Value, more: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}
