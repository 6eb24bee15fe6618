//! What needs a hand on the device. `tests/end_to_end/serve.rs` drives the binary for the rest.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::{Settings, serve};
use crate::{Model, ReplyOptions};

#[test]
fn health_and_requests_fail_once_the_device_is_lost() {
    let Some(adapter) = crate::gpu::testing::adapter() else { return };
    let descriptor = wgpu::DeviceDescriptor { required_limits: adapter.limits(), ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    let model = Model::builder("tests/families/llama2/model.gguf").threads(1).wgpu_device(&adapter, &device, &queue);
    let (model, listener) = (model.load().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    let settings = Settings {
        name: "model".into(),
        api_key: None,
        cors_origins: Vec::new(),
        max_body_bytes: 1000,
        max_queue: 1,
        reuses_prefixes: true,
        defaults: ReplyOptions::default(),
        report: Box::new(|_| ()),
    };
    std::thread::spawn(|| serve(listener, model, settings));
    let statuses = || {
        ["GET /health HTTP/1.0\r\n\r\n", "POST /v1/completions HTTP/1.0\r\ncontent-length: 14\r\n\r\n{\"prompt\":[5]}"]
            .map(|request| {
                let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
                stream.write_all(request.as_bytes()).unwrap();
                stream.read_to_string(&mut response).unwrap();
                response.split(' ').nth(1).unwrap().to_owned()
            })
    };
    assert_eq!(statuses(), ["200", "200"]);
    device.destroy();
    assert_eq!(statuses(), ["503", "503"]);
}
