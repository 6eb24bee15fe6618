//! A mixture that is many times its RAM budget, through the public API. .ci/platforms runs it on an emulated ARM processor.
//!
//! It reads Linux's accounts of the whole process, so no other test may run beside it.

use std::collections::HashSet;
use std::{env, fs};

use crate::{Draft, Model, ReplyOptions, Sampling};

const RAM_BUDGET: u64 = 24 << 20;
const REPLY_TOKENS: usize = 16;

/// The number after `name`, in one of the process's files in /proc.
fn account(file: &str, name: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    let rest = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

fn peak_resident_bytes() -> u64 {
    account("status", "VmHWM:") << 10
}

/// The tokens of a greedy reply, and the bytes that the process read from files while it made them.
fn reply(model: &Model) -> (Vec<u32>, u64) {
    let options = ReplyOptions::default().with_sampling(Sampling::greedy()).with_ignore_eos(true);
    let (prompt, mut session) = ("Question: Tom has 3 apples", model.session().unwrap());
    let read_before = account("io", "rchar:");
    for event in session.complete(prompt, &options.with_max_tokens(REPLY_TOKENS)).unwrap() {
        event.unwrap();
    }
    let tokens = session.tokens();
    (tokens[tokens.len() - REPLY_TOKENS..].to_vec(), account("io", "rchar:") - read_before)
}

#[test]
#[ignore = "needs a process of its own, and the path of a grown mixture in MIXTURE"]
fn a_mixture_runs_from_disk_in_a_phones_memory() {
    let path = env::var("MIXTURE").expect("MIXTURE names a model");
    let file_bytes = fs::metadata(&path).unwrap().len();
    assert!(file_bytes > 8 * RAM_BUDGET, "the model is too small to show anything");
    let builder = || Model::builder(&path).device("cpu").threads(4).context(64).draft(Draft::None);

    let (from_disk, read_bytes) = reply(&builder().ram_budget(RAM_BUDGET).load().unwrap());
    // This counts the program too, and any emulator.
    let peak_bytes = peak_resident_bytes();
    println!("a file of {file_bytes} bytes: the reply read {read_bytes}, and at most {peak_bytes} were resident");
    assert!(peak_bytes < file_bytes / 3 * 2 && read_bytes > 2 * RAM_BUDGET);

    let (from_ram, read_bytes) = reply(&builder().load().unwrap());
    assert!(peak_resident_bytes() > file_bytes && read_bytes < 1 << 20, "the second model is not all in RAM");
    assert_eq!(from_disk, from_ram);
    assert!(from_ram.iter().collect::<HashSet<_>>().len() > 4, "so dull a reply shows little: {from_ram:?}");
}
