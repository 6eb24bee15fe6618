//! `list`, `show` and `rm` on a home folder with each kind of store, and the habits of other tools.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

const COMMIT: &str = "0123456789012345678901234567890123456789";
const CACHED: &str = "hub/models--org--cached";

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        let (model, digest) = (fs::read(DENSE).unwrap(), "ab".repeat(32));
        let layer = json!({"mediaType": "application/vnd.ollama.image.model", "digest": format!("sha256:{digest}")});
        home.put("ollama/manifests/registry.ollama.ai/library/tiny/latest", json!({"layers": [layer]}).to_string());
        home.put(&format!("ollama/blobs/sha256-{digest}"), &model);
        home.put(".lmstudio/models/org/studio/studio-Q4_0.gguf", &model);
        home.put(&format!("{CACHED}/refs/main"), COMMIT);
        home.put(&format!("{CACHED}/snapshots/{COMMIT}/cached-Q4_0.gguf"), &model);
        home
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn put(&self, file: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        fs::write(self.path(file), bytes).unwrap();
    }

    fn call(&self, words: &str) -> Call {
        let mut call = emberline(words);
        call.command.env("HOME", self.0.path()).env("USERPROFILE", self.0.path());
        call.command.env("HF_HUB_CACHE", self.path("hub")).env("OLLAMA_MODELS", self.path("ollama"));
        call
    }

    fn names(&self) -> Vec<String> {
        let listed = self.call("list").json();
        listed["models"].as_array().unwrap().iter().map(|model| model["name"].as_str().unwrap().into()).collect()
    }
}

#[test]
fn every_model_that_is_listed_runs_by_that_name() {
    let home = Home::new();
    let tags = home.path("ollama/manifests/registry.ollama.ai/library/tiny");
    fs::copy(tags.join("latest"), tags.join("8b")).unwrap();
    home.put(".lmstudio/models/org/cached/cached-Q8_0.gguf", fs::read(DENSE).unwrap());
    let names = home.names();
    assert_eq!(names, ["org/cached", "tiny:8b", "tiny:latest", "org/cached:cached-Q8_0.gguf", "org/studio"]);
    for name in names.iter().map(String::as_str).chain(["tiny"]) {
        let reply =
            home.call(&format!("run {name} --device cpu -t 2 --temp 0 -n {COMPLETION_TOKENS}")).arg(PROMPT).json();
        assert_eq!(reply["text"], COMPLETION, "{name}");
    }
}

#[test]
fn rm_asks_first_and_touches_only_the_hubs_cache() {
    let home = Home::new();
    home.call("rm tiny --yes").fails(1, "remove it there");
    home.call("rm org/studio --yes").fails(1, "remove it there");
    home.put("own.gguf", "GGUF");
    home.call("rm --yes").arg(home.path("own.gguf")).fails(1, "delete it yourself");
    home.call("rm org/cached").fails(2, "frees");
    assert!(home.names().len() == 3 && home.path("own.gguf").exists());

    let freed = number(&home.call("rm org/cached --yes").json(), "freed_bytes");
    assert_eq!((freed as u64, home.names().len()), (fs::metadata(DENSE).unwrap().len(), 2));
    home.call("rm org/cached --yes").fails(1, "not downloaded");
}

#[test]
fn show_gives_a_models_facts() {
    let facts = emberline(&format!("show {DENSE}")).json();
    assert_eq!((&facts["family"], &facts["chat"], &facts["path"]), (&json!("llama"), &json!(false), &json!(DENSE)));
    assert!(number(&facts["types"], "Q4_0") > 0.5 * number(&facts, "bytes"));
    let model = dense_with_template();
    let (table, _) = emberline("show").arg(model.path()).exits(0);
    assert!(table.contains("trained context") && table.contains("only in a built-in form"), "{table}");
}

#[test]
fn the_habits_of_other_tools_work_or_get_a_hint() {
    let home = Home::new();
    let run = format!("run --device cpu -t 2 --temperature 0 -n {COMPLETION_TOKENS} -c 1k");
    let (reply, log) = home.call(&format!("{run} -hf org/cached:Q4_0")).arg(PROMPT).exits(0);
    assert_eq!(reply.trim_end(), COMPLETION);
    assert!(
        log.starts_with("org/cached:Q4_0 on ") && log.contains("context of 1024") && !log.contains("selector"),
        "{log}"
    );
    let folder: &Path = &home.path(".lmstudio/models/org/studio");
    assert_eq!(home.call(&format!("{run} --quiet")).arg(folder).arg(PROMPT).exits(0), (reply, String::new()));
    home.call("run -m tiny One -p Two").fails(2, "once");
    home.call("run tiny -ngl 99").fails(2, "--vram-budget");
}
