//! `serve` with many clients, and memory over time.

use serde_json::{Value, json};

use crate::client::*;
use crate::serve::serve;
use crate::support::*;

/// Far longer than any test waits for.
const ENDLESS: usize = 30_000;

pub fn endless(stream: bool) -> Value {
    json!({"prompt": PROMPT, "max_tokens": ENDLESS, "ignore_eos": true, "stream": stream})
}

/// A figure of Linux's on a process: KiB, or a count.
#[cfg(target_os = "linux")]
pub fn status(process: u32, field: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn a_client_that_leaves_frees_the_model_and_its_place_in_the_queue() {
    let server = Server::start(serve("-c 4096 --parallel 1 --max-queue 1"));
    server.logged("a context of 4096 tokens");
    let mut first = server.post(TEXT_PATH, &endless(true)).chunks();
    first.next().unwrap();
    let waiting = server.post(TEXT_PATH, &endless(true));
    let refused = server.post(TEXT_PATH, &endless(true));
    assert!(waiting.status == 200 && refused.headers.contains("retry-after"));
    refused.fails(429, "queue is full");
    server.send("GET /health", "", "").json(200);

    drop(waiting);
    let next = std::iter::repeat_with(|| server.post(TEXT_PATH, &endless(true))).find(|it| it.status == 200).unwrap();
    drop(first);
    assert!(server.logged(" tokens").contains("the client left; stopped after"));
    next.chunks().next().unwrap();
    assert!(server.logged(" tokens").contains("the client left; stopped after"));
}

#[test]
fn a_client_that_leaves_before_a_whole_reply_stops_it_too() {
    let server = Server::start(serve("-c 4096 --parallel 1 --max-queue 0"));
    server.logged("a context of 4096 tokens");
    // Each quick request gets in only until the endless one has.
    let quick = json!({"prompt": "a", "max_tokens": 0});
    let leaver = loop {
        let leaver = server.write("POST /v1/completions", "", &endless(false).to_string());
        std::thread::sleep(std::time::Duration::from_millis(200));
        if server.post(TEXT_PATH, &quick).status == 429 {
            break leaver;
        }
    };
    drop(leaver);
    while server.post(TEXT_PATH, &quick).status == 429 {}
    let usage = &server.post(TEXT_PATH, &json!({"prompt": "a", "max_tokens": 1})).json(200)["usage"];
    assert_eq!(usage["completion_tokens"], 1);
    let lines =
        std::iter::repeat_with(|| server.logged(" tokens")).take_while(|line| !line.contains("reply: 1 tokens"));
    assert!(lines.filter(|line| !line.contains("reply: 0 tokens")).all(|line| line.contains(" 499 ")));
}

#[test]
fn two_hundred_requests_from_sixteen_clients_get_what_they_get_alone() {
    const REQUESTS: usize = 200;
    const CLIENTS: usize = 16;
    const KINDS: usize = 20;
    let mut call = serve("--no-prefix-reuse -c 1024");
    // glibc's heap for each thread would grow with the number of threads that happen to overlap.
    call.command.env("MALLOC_ARENA_MAX", "1");
    let server = Server::start(call);
    // Pages and scratch take memory when they are first used, which would depend on how the requests overlap.
    server.post(TEXT_PATH, &json!({"prompt": "7".repeat(1000), "max_tokens": 1})).json(200);
    let request = |index: usize| {
        let (kind, length) = (index % KINDS, if index % 3 == 2 { ENDLESS } else { 12 });
        let prompt = format!("{PROMPT} and {kind}");
        json!({"prompt": prompt, "seed": kind, "max_tokens": length, "ignore_eos": true, "stream": true, "logprobs": 1})
    };
    let choices = |request: &Value| server.post(TEXT_PATH, request).chunks().map(|mut chunk| chunk["choices"].take());
    let whole = |kind| choices(&with(&request(kind), json!({"max_tokens": 12}))).collect::<Vec<_>>();
    let alone: Vec<_> = (0..KINDS).map(whole).collect();
    assert_ne!(alone[0], alone[1]);

    let round = |requests: std::ops::Range<usize>| {
        std::thread::scope(|scope| {
            for client in 0..CLIENTS {
                let (own, alone) = (requests.clone().skip(client).step_by(CLIENTS), &alone);
                scope.spawn(move || {
                    for index in own {
                        let wanted = if index % 3 == 2 { &alone[index % KINDS][..2] } else { &alone[index % KINDS] };
                        let most = if index % 3 == 2 { 2 } else { usize::MAX };
                        assert_eq!(choices(&request(index)).take(most).collect::<Vec<_>>(), wanted, "request {index}");
                    }
                });
            }
        });
    };
    round(0..REQUESTS / 4);
    #[cfg(target_os = "linux")]
    let early = status(server.child.id(), "RssAnon");
    round(REQUESTS / 4..REQUESTS);
    #[cfg(target_os = "linux")]
    {
        let late = status(server.child.id(), "RssAnon");
        println!("{early} KiB after {} requests, {late} KiB after {REQUESTS}", REQUESTS / 4);
        assert!(late < early + 2048, "{early} KiB grew to {late} KiB");
    }
}

#[test]
fn a_reused_prefix_gives_the_same_logits_within_rounding() {
    let servers = ["", "--no-prefix-reuse"].map(|flag| Server::start(serve(flag)));
    let mut prompt = PROMPT.to_owned();
    for turn in 0..4 {
        let request = json!({"prompt": prompt, "temperature": 0, "max_tokens": 8, "logprobs": 5});
        let [reused, fresh] = servers.each_ref().map(|server| server.post(TEXT_PATH, &request).json(200));
        let cached = |reply: &Value| number(&reply["usage"]["prompt_tokens_details"], "cached_tokens");
        assert_eq!((cached(&reused) > 0.0, cached(&fresh)), (turn > 0, 0.0));
        let tops = |reply: &Value| reply["choices"][0]["logprobs"]["top_logprobs"].as_array().unwrap().clone();
        for (reused, fresh) in tops(&reused).iter().zip(tops(&fresh)) {
            for token in fresh.as_object().unwrap().keys() {
                assert!((number(reused, token) - number(&fresh, token)).abs() < 1e-3, "{reused} {fresh}");
            }
        }
        prompt += &format!("{} So", fresh["choices"][0]["text"].as_str().unwrap());
    }
}

#[test]
#[cfg(unix)]
fn a_server_that_is_told_to_end_finishes_its_reply() {
    let mut server = Server::start(serve(""));
    let mut chunks = server.post(TEXT_PATH, &with(&endless(true), json!({"max_tokens": 300}))).chunks();
    chunks.next().unwrap();
    signal(&server.child, "TERM");
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "length");
    server.ends();
}

/// In KiB: what Rust and the driver hold of the heap, and the writable mappings outside it. The resident size would
/// also count holes in the heap, which come and go by more than a model's size.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code)]
fn memory_in_use() -> usize {
    unsafe extern "C" {
        safe fn mallinfo2() -> Mallinfo;
    }
    #[repr(C)]
    struct Mallinfo([usize; 10]);
    const FREE_BYTES: usize = 8;
    status(std::process::id(), "VmData") - mallinfo2().0[FREE_BYTES] / 1024
}

/// Other tests would move the process's figures, so this one runs again in a process of its own.
#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn twenty_loads_and_drops_leak_nothing() {
    const ALONE: &str = "EMBERLINE_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut test = std::process::Command::new(std::env::current_exe().unwrap());
        test.args(["--exact", "load::twenty_loads_and_drops_leak_nothing", "--nocapture"]).env(ALONE, "1");
        // One heap, and no stacks kept for later threads.
        let tunables = "glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0";
        let output = test.env("GLIBC_TUNABLES", tunables).output().unwrap();
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        println!("{stdout}");
        return assert!(output.status.success() && stdout.contains("1 passed"), "{stderr}");
    }
    for device in ["cpu"].into_iter().chain(crate::embedding::open_device().map(|_| "0")) {
        let cycle = |_| {
            let model = crate::library::builder(DENSE).device(device).threads(2).hot_ratio(0.5).load().unwrap();
            assert_eq!(crate::library::complete(&model, "Tom", &crate::library::greedy(1)).2.reply_tokens, 1);
            let loaded = memory_in_use();
            drop(model);
            let files = std::fs::read_dir("/proc/self/fd").unwrap().count();
            [loaded, memory_in_use(), status(std::process::id(), "Threads"), files]
        };
        let after: Vec<_> = (0..20).map(cycle).collect();
        let ([loaded, early, threads, files], late) = (after[2], after[19]);
        println!("{device}: {loaded} KiB with the third load, {early} KiB after it, {} KiB after 20", late[1]);
        assert!(loaded > early + 1024, "the measure does not see a model: {after:?}");
        assert!(late[1] < early + 1024 && late[2] <= threads && late[3] <= files, "{device}: {after:?}");
    }
}
