use std::fs;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use super::mock::{COMMIT, Fault, MockHub, etag};
use super::*;

const FOLDER_FILES: [&str; 4] = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];
const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");

fn hub(home: &Path, variables: &[(&str, &str)]) -> Hub {
    Hub::from_variables(home, |wanted| variables.iter().find(|(name, _)| *name == wanted).map(|it| it.1.into()))
}

/// A mock hub, and an empty `HF_HOME`.
struct Setup {
    server: MockHub,
    home: TempDir,
    reports: Arc<Mutex<Vec<(String, u64, u64)>>>,
}

impl Setup {
    fn new(files: &[&str]) -> Self {
        Self { server: MockHub::with_files(files), home: tempfile::tempdir().unwrap(), reports: Arc::default() }
    }

    fn fetch_with(&self, name: &str, needs: Needs, variables: &[(&str, &str)]) -> Result<Location> {
        let own = [("HF_HOME", self.home.path().to_str().unwrap()), ("HF_ENDPOINT", &self.server.endpoint)];
        let reports = self.reports.clone();
        let progress: Progress =
            Arc::new(move |file, done, size| reports.lock().unwrap().push((file.into(), done, size)));
        let hub = hub(&self.home.path().join("unused"), &[variables, &own].concat());
        hub.fetch(&HubModel::parse(name).unwrap(), needs, &progress)
    }

    fn fetch(&self, name: &str) -> Result<Location> {
        self.fetch_with(name, Needs::Everything, &[])
    }

    fn refusal(&self, name: &str, variables: &[(&str, &str)]) -> String {
        self.fetch_with(name, Needs::Everything, variables).unwrap_err().to_string()
    }

    fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--org--repo")
    }

    fn snapshot(&self) -> PathBuf {
        self.repository().join("snapshots").join(COMMIT)
    }

    /// Those since the last call.
    fn downloads(&self) -> Vec<String> {
        std::mem::take(&mut self.server.state().downloads)
    }
}

#[test]
fn the_variables_place_the_cache_as_they_do_for_other_clients() {
    for (variables, expected) in [
        (&[][..], "/home/.cache/huggingface/hub"),
        (&[("HF_HOME", "")], "/home/.cache/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "/xdg")], "/xdg/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "/xdg"), ("HF_HOME", "/hf")], "/hf/hub"),
        (&[("HF_HOME", "~/hf")], "/home/hf/hub"),
        (&[("HF_HOME", "/hf"), ("HF_HUB_CACHE", "/cache")], "/cache"),
    ] {
        assert_eq!(hub(Path::new("/home"), variables).cache, Path::new(expected));
    }
    let unset = hub(Path::new("/home"), &[("HF_ENDPOINT", ""), ("HF_TOKEN", ""), ("HF_HUB_OFFLINE", "0")]);
    assert_eq!((unset.endpoint.as_str(), unset.token, unset.offline), (DEFAULT_ENDPOINT, None, false));
}

#[test]
fn a_download_takes_only_what_it_needs_into_the_usual_layout() {
    let setup = Setup::new(&[&FOLDER_FILES[..], &["README.md", "pytorch_model.bin", "model.Q8_0.gguf"]].concat());
    assert_eq!(setup.fetch("org/repo").unwrap(), Location::Folder(setup.snapshot()));
    assert_eq!(setup.downloads(), FOLDER_FILES);
    assert_eq!(fs::read_to_string(setup.repository().join("refs/main")).unwrap(), COMMIT);
    for file in FOLDER_FILES {
        assert_eq!(fs::read_to_string(setup.snapshot().join(file)).unwrap(), file);
        assert_eq!(fs::read_to_string(setup.repository().join("blobs").join(etag(file.as_bytes()))).unwrap(), file);
    }
    let reports = setup.reports.lock().unwrap();
    let weights: Vec<_> = reports.iter().filter(|it| it.0 == "model.safetensors").map(|it| (it.1, it.2)).collect();
    assert!(weights.is_sorted() && weights[0] == (0, 17) && weights.ends_with(&[(17, 17)]), "{weights:?}");
}

#[test]
fn a_cached_model_needs_no_request() {
    let setup = Setup::new(&FOLDER_FILES);
    let location = setup.fetch("org/repo").unwrap();
    setup.server.state().requests = 0;
    assert_eq!(setup.fetch("org/repo").unwrap(), location);
    assert_eq!(setup.fetch_with("org/repo", Needs::Everything, &[OFFLINE]).unwrap(), location);
    assert_eq!(setup.server.state().requests, 0);
}

#[test]
fn a_tokenizer_comes_without_the_weights_which_follow_when_needed() {
    let setup = Setup::new(&FOLDER_FILES);
    setup.fetch_with("org/repo", Needs::TokenizerOnly, &[]).unwrap();
    assert_eq!(setup.downloads(), FOLDER_FILES[..3]);
    assert!(setup.refusal("org/repo", &[OFFLINE]).contains("HF_HUB_OFFLINE"));
    setup.fetch("org/repo").unwrap();
    assert_eq!(setup.downloads(), ["model.safetensors"]);
}

#[test]
fn offline_mode_makes_no_request() {
    let setup = Setup::new(&FOLDER_FILES);
    for value in ["1", "TRUE", "yes"] {
        assert!(setup.refusal("org/repo", &[("HF_HUB_OFFLINE", value)]).contains("unset HF_HUB_OFFLINE"));
    }
    assert_eq!(setup.server.state().requests, 0);
}

#[test]
fn another_clients_download_is_used_offline_and_completed_online() {
    let setup = Setup::new(&FOLDER_FILES);
    let location = setup.fetch("org/repo").unwrap();
    fs::remove_dir_all(setup.repository().join(".emberline")).unwrap();
    fs::remove_file(setup.snapshot().join("tokenizer_config.json")).unwrap();
    assert_eq!(setup.fetch_with("org/repo", Needs::Everything, &[OFFLINE]).unwrap(), location);
    setup.server.state().closed = true;
    assert_eq!(setup.fetch("org/repo").unwrap(), location);
    setup.server.state().closed = false;
    assert_eq!(setup.fetch("org/repo").unwrap(), location);
    assert!(setup.snapshot().join("tokenizer_config.json").exists());
}

#[test]
fn a_gated_repository_needs_the_token() {
    let setup = Setup::new(&FOLDER_FILES);
    setup.server.state().token = Some("right");
    let message = setup.refusal("org/repo", &[("HF_TOKEN", "wrong")]);
    assert!(message.contains("gated") && message.contains("HF_TOKEN") && !message.contains("wrong"), "{message}");
    // A token that was pasted from a file often ends in a newline.
    setup.fetch_with("org/repo", Needs::Everything, &[("HF_TOKEN", "right\n")]).unwrap();
    assert_eq!(setup.downloads(), FOLDER_FILES);
}

#[test]
fn shards_come_from_the_index_and_stay_in_the_snapshot() {
    let index = "model.safetensors.index.json";
    let setup_with = |second: &str| {
        let setup = Setup::new(&["config.json", "tokenizer.json", "a.safetensors", second, "other.safetensors"]);
        let content = serde_json::json!({ "weight_map": { "x": "a.safetensors", "y": second, "z": second } });
        setup.server.state().files.insert(index.into(), content.to_string().into());
        setup
    };
    let setup = setup_with("b.safetensors");
    setup.fetch("org/repo").unwrap();
    assert_eq!(setup.downloads()[2..], [index, "a.safetensors", "b.safetensors"]);
    assert!(setup_with("../b.safetensors").refusal("org/repo", &[]).contains("not a file in this folder"));
}

#[test]
fn a_quant_picks_one_gguf_model() {
    let parts = ["Q6_K/m-Q6_K-00002-of-00002.gguf", "Q6_K/m-Q6_K-00001-of-00002.gguf"];
    let singles = ["m.Q4_K_M.gguf", "m-BF16.gguf", "m-F16.gguf", "a.Q8_0.gguf", "b.Q8_0.gguf", "../m.Q5_0.gguf"];
    let setup = Setup::new(&[&parts[..], &singles].concat());
    for (quant, files) in [
        ("q4_k_m", &["m.Q4_K_M.gguf"][..]),
        ("F16", &["m-F16.gguf"]),
        ("b.Q8_0.gguf", &["b.Q8_0.gguf"]),
        ("Q6_K", &parts),
    ] {
        let expected = Location::Gguf(setup.snapshot().join(files[files.len() - 1]));
        assert_eq!(setup.fetch(&format!("org/repo:{quant}")).unwrap(), expected);
        assert_eq!(setup.downloads(), files);
    }
    assert!(setup.refusal("org/repo:Q8_0", &[]).ends_with("one of a.Q8_0.gguf, b.Q8_0.gguf"));
    assert!(setup.refusal("org/repo:Q5_0", &[]).contains("no GGUF file of that quant"));
    assert!(setup.refusal("org/repo", &[]).contains("org/repo:QUANT"));

    fs::remove_dir_all(setup.repository().join(".emberline")).unwrap();
    setup.fetch_with("org/repo:Q6_K", Needs::Everything, &[OFFLINE]).unwrap();
    fs::remove_file(setup.snapshot().join(parts[0])).unwrap();
    assert!(setup.refusal("org/repo:Q6_K", &[OFFLINE]).contains("not wholly"));
}

#[test]
fn a_powerinfer_model_comes_with_its_counts() {
    let files = ["activation/activation_0.pt", "activation/activation_1.pt", "m.q4.powerinfer.gguf"];
    let setup = Setup::new(&[&files[..], &["config.json"]].concat());
    assert_eq!(setup.fetch("org/repo").unwrap(), Location::Gguf(setup.snapshot().join(files[2])));
    assert_eq!(setup.downloads(), files);
}

#[test]
fn a_failed_download_is_not_cached() {
    for fault in [Fault::CutShort, Fault::ErrorPage] {
        let setup = Setup::new(&["m.gguf"]);
        setup.server.state().fault = Some(fault);
        assert!(matches!(setup.fetch("org/repo"), Err(Error::Download(_))), "{fault:?}");
        setup.server.state().fault = None;
        setup.fetch("org/repo").unwrap();
        assert_eq!(fs::read_to_string(setup.snapshot().join("m.gguf")).unwrap(), "m.gguf");
    }
}

#[test]
fn each_failure_names_its_way_out() {
    let setup = Setup::new(&FOLDER_FILES);
    assert!(setup.refusal("org/typo", &[]).contains("check the name"));
    assert!(setup.refusal("org/repo:Q4_0", &[]).contains("leave out the colon"));
    assert!(setup.refusal("org/repo", &[("HF_ENDPOINT", "no scheme")]).contains("HF_ENDPOINT is not a URL"));
    let file = setup.home.path().join("file");
    fs::write(&file, "").unwrap();
    assert!(setup.refusal("org/repo", &[("HF_HOME", file.to_str().unwrap())]).contains("set HF_HOME"));
    assert!(Setup::new(&["config.json", "pytorch_model.bin"]).refusal("org/repo", &[]).contains("has no weights"));
    assert!(Setup::new(&["config.json", "model.safetensors"]).refusal("org/repo", &[]).contains("no tokenizer.json"));
}
