#[cfg(feature = "cli")]
mod managing;
mod preview;

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tempfile::TempDir;

use super::mock::{COMMIT, EXPIRED_TOKEN, Fault, MockHub, etag};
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
    /// Most tests have none, since their files hold no model.
    check: Option<Check>,
}

impl Setup {
    fn new(files: &[&str]) -> Self {
        let home = tempfile::tempdir().unwrap();
        Self { server: MockHub::with_files(files), home, reports: Arc::default(), check: None }
    }

    fn fetch_with(&self, name: &str, needs: Needs, variables: &[(&str, &str)]) -> Result<Location> {
        let own = [("HF_HOME", self.home.path().to_str().unwrap()), ("HF_ENDPOINT", &self.server.endpoint)];
        let reports = self.reports.clone();
        let progress: Progress =
            Arc::new(move |file, done, size| reports.lock().unwrap().push((file.into(), done, size)));
        let hub = hub(&self.home.path().join("unused"), &[variables, &own].concat());
        hub.fetch(&HubModel::parse(name).unwrap(), needs, self.check, &progress)
    }

    fn hub(&self) -> Hub {
        let variables = [("HF_HOME", self.home.path().to_str().unwrap()), ("HF_ENDPOINT", &self.server.endpoint)];
        hub(&self.home.path().join("unused"), &variables)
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
        self.server.state().downloads.drain(..).map(|(name, _)| name).collect()
    }

    /// The byte that each of those started from.
    fn starts(&self) -> Vec<usize> {
        self.server.state().downloads.drain(..).map(|(_, start)| start).collect()
    }

    /// Where `file` grows.
    fn partial(&self, file: &str) -> PathBuf {
        self.repository().join("blobs").join(etag(file, file.as_bytes()) + ".incomplete")
    }

    #[track_caller]
    fn assert_has(&self, file: &str) {
        assert_eq!(fs::read_to_string(self.snapshot().join(file)).unwrap(), file);
        assert!(!self.partial(file).exists());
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
    assert_eq!((unset.endpoint.as_str(), unset.token.is_some(), unset.offline), (DEFAULT_ENDPOINT, false, false));
}

#[test]
fn a_download_takes_only_what_it_needs_into_the_usual_layout() {
    let setup = Setup::new(&[&FOLDER_FILES[..], &["README.md", "pytorch_model.bin", "model.Q8_0.gguf"]].concat());
    assert_eq!(setup.fetch("org/repo").unwrap(), Location::Folder(setup.snapshot()));
    assert_eq!(setup.downloads(), FOLDER_FILES);
    assert_eq!(fs::read_to_string(setup.repository().join("refs/main")).unwrap(), COMMIT);
    for file in FOLDER_FILES {
        setup.assert_has(file);
        #[cfg(unix)]
        assert_eq!(fs::read_to_string(setup.partial(file).with_extension("")).unwrap(), file);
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
    setup.server.state().closed = Some(403);
    assert_eq!(setup.fetch("org/repo").unwrap(), location);
    setup.server.state().closed = None;
    assert_eq!(setup.fetch("org/repo").unwrap(), location);
    assert!(setup.snapshot().join("tokenizer_config.json").exists());
}

#[test]
fn a_gated_repository_needs_the_token() {
    let setup = Setup::new(&FOLDER_FILES);
    setup.server.state().token = Some("right");
    let message = setup.refusal("org/repo", &[("HF_TOKEN", "wrong")]);
    assert!(message.contains("gated") && message.contains("HF_TOKEN") && !message.contains("wrong"), "{message}");
    assert!(setup.refusal("org/repo", &[]).contains("accept its terms at https://huggingface.co/org/repo"));
    // A token that was pasted from a file often ends in a newline.
    setup.fetch_with("org/repo", Needs::Everything, &[("HF_TOKEN", "right\n")]).unwrap();
    assert_eq!(setup.downloads(), FOLDER_FILES);
    assert!(!setup.server.state().store_saw_a_token);
}

#[test]
fn a_saved_token_is_used_unless_that_is_turned_off() {
    let setup = Setup::new(&["m.gguf"]);
    setup.server.state().token = Some("right");
    fs::write(setup.home.path().join("token"), "right\n").unwrap();
    assert!(setup.refusal("org/repo", &[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).contains("gated"));
    setup.fetch("org/repo").unwrap();
}

#[test]
fn a_token_that_has_expired_is_left_out_and_named_if_one_is_needed() {
    for from_file in [true, false] {
        let setup = Setup::new(&["m.gguf"]);
        let file = setup.home.path().join("token");
        fs::write(&file, EXPIRED_TOKEN).unwrap();
        let variables = [("HF_TOKEN", if from_file { "" } else { EXPIRED_TOKEN })];
        setup.server.state().token = Some("right");
        for name in ["org/repo", "org/private"] {
            let message = setup.refusal(name, &variables);
            assert!(message.contains("refuses your token") && !message.contains(EXPIRED_TOKEN), "{message}");
            assert_eq!([file.to_str().unwrap(), "HF_TOKEN"].map(|it| message.contains(it)), [from_file, !from_file]);
        }
        setup.server.state().token = None;
        setup.fetch_with("org/repo", Needs::Everything, &variables).unwrap();
        setup.assert_has("m.gguf");
    }
}

#[test]
fn a_busy_hub_is_waited_for_as_long_as_it_asks() {
    for header in ["retry-after: DATE", "retry-after: 1", "retry-after: 1.5", "ratelimit: \"api\";r=0;t=1"] {
        let setup = Setup::new(&["m.gguf"]);
        let (until, date) =
            (Instant::now() + Duration::from_millis(900), jiff::Timestamp::now() + Duration::from_secs(2));
        let date = jiff::fmt::rfc2822::DateTimePrinter::new().timestamp_to_rfc9110_string(&date).unwrap();
        setup.server.state().busy = Some((until, header.replace("DATE", &date)));
        setup.fetch("org/repo").unwrap();
        // One request is refused at most. Then come the listing, the file's size, its facts and its content.
        assert!(setup.server.state().requests <= 5, "{header}");
    }
}

#[test]
fn a_busy_hub_is_not_waited_for_past_the_limit_or_when_the_cache_will_do() {
    let setup = Setup::new(&["m.gguf"]);
    let busy = |seconds| Some((Instant::now() + Duration::from_secs(seconds), format!("retry-after: {seconds}")));
    setup.server.state().busy = busy(3600);
    assert!(setup.refusal("org/repo", &[]).contains("asks for a wait of 3600 s"));
    for header in ["retry-after: 3599.5", "ratelimit: \"api\";r=0;t=3599.5"] {
        setup.server.state().busy = Some((Instant::now() + Duration::from_secs(3600), header.into()));
        assert!(setup.refusal("org/repo", &[]).contains("asks for a wait of 3600 s"), "{header}");
    }

    setup.server.state().busy = None;
    let location = setup.fetch("org/repo").unwrap();
    fs::remove_dir_all(setup.repository().join(".emberline")).unwrap();
    setup.server.state().busy = busy(300);
    setup.server.state().requests = 0;
    assert_eq!(setup.fetch("org/repo").unwrap(), location);
    assert_eq!(setup.server.state().requests, 1);
}

#[test]
fn a_quant_of_an_older_commit_is_still_found_unless_that_is_another_branch() {
    let setup = Setup::new(&["m-Q4_0.gguf", "m-Q8_0.gguf"]);
    let older = setup.fetch("org/repo:Q4_0").unwrap();
    setup.server.state().newer_commit = Some("fedcba9876543210fedcba9876543210fedcba98");
    let newer = setup.fetch("org/repo:Q8_0").unwrap();
    setup.server.state().requests = 0;
    assert_eq!(setup.fetch("org/repo:Q4_0").unwrap(), older);
    assert_eq!(setup.server.state().requests, 0);

    // As if another client had fetched them.
    fs::remove_dir_all(setup.repository().join(".emberline")).unwrap();
    let offline =
        ["org/repo:Q4_0", "org/repo:Q8_0"].map(|it| setup.fetch_with(it, Needs::Everything, &[OFFLINE]).unwrap());
    assert_eq!(offline, [older, newer]);
    fs::write(setup.repository().join("refs/checkpoint"), COMMIT).unwrap();
    assert!(setup.refusal("org/repo:Q4_0", &[OFFLINE]).contains("not wholly"));
}

#[test]
fn a_newer_commit_that_another_client_fetched_wins_over_a_listed_one() {
    const NEWER: &str = "fedcba9876543210fedcba9876543210fedcba98";
    let setup = Setup::new(&["m.gguf"]);
    setup.fetch("org/repo").unwrap();
    let newer = setup.repository().join("snapshots").join(NEWER);
    fs::create_dir(&newer).unwrap();
    fs::write(newer.join("m.gguf"), "m.gguf").unwrap();
    fs::write(setup.repository().join("refs/main"), NEWER).unwrap();
    setup.server.state().newer_commit = Some(NEWER);
    for variables in [&[OFFLINE][..], &[]] {
        let location = setup.fetch_with("org/repo", Needs::Everything, variables).unwrap();
        assert_eq!(location, Location::Gguf(newer.join("m.gguf")));
    }
}

#[test]
fn a_repository_that_was_renamed_is_followed() {
    let setup = Setup::new(&FOLDER_FILES);
    setup.server.state().token = Some("right");
    setup.fetch_with("org/old-name", Needs::Everything, &[("HF_TOKEN", "right")]).unwrap();
    assert_eq!(setup.downloads(), FOLDER_FILES);
}

#[test]
fn a_tokenizer_comes_in_the_best_form_that_there_is() {
    let forms = ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"];
    for (first, expected) in [(0, &forms[..1]), (1, &forms[1..2]), (2, &forms[2..])] {
        let setup = Setup::new(&[&forms[first..], &["config.json"]].concat());
        setup.fetch_with("org/repo", Needs::TokenizerOnly, &[]).unwrap();
        assert_eq!(setup.downloads()[1..], *expected);
    }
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
    assert!(Setup::new(&singles[1..]).refusal("org/repo", &[]).contains("org/repo:QUANT"));
    assert!(Setup::new(&parts[1..]).refusal("org/repo", &[]).contains("has no Q6_K/m-Q6_K-00002-of-00002.gguf"));

    fs::remove_dir_all(setup.repository().join(".emberline")).unwrap();
    setup.fetch_with("org/repo:Q6_K", Needs::Everything, &[OFFLINE]).unwrap();
    fs::remove_file(setup.snapshot().join(parts[0])).unwrap();
    assert!(setup.refusal("org/repo:Q6_K", &[OFFLINE]).contains("not wholly"));
}

#[test]
fn the_plainest_file_of_a_quant_is_picked() {
    for (quant, files) in [
        ("", ["m-Q4_K_M.gguf", "m-Q2_K.gguf", "m-Q8_0.gguf"]),
        ("", ["m-Q8_0.gguf", "mmproj-F16.gguf", "m.imatrix.gguf"]),
        ("", ["m-Q4_K_M-imatrix.gguf", "m-F16.gguf", "imatrix.gguf"]),
        ("", ["m-Q8_0.gguf", "imatrix_unsloth.gguf", "m-F16-imatrix-v2.gguf"]),
        (":F16", ["m-Imatrix-F16.gguf", "m-F16.imatrix.gguf", "imatrix/m.gguf"]),
        (":TQ1_0", ["m-imatrix-TQ1_0.gguf", "m-imatrix-Q8_0.gguf", "imatrix.gguf"]),
        (":mtp-m.gguf", ["mtp-m.gguf", "m.gguf", "mtp-m-Q8_0.gguf"]),
        (":m.gguf", ["m.gguf", "MTP/m.gguf", "mtp-m.gguf"]),
        (":IQ4_XS", ["m-IQ4_XS-imatrix.gguf", "m-Q8_0-imatrix.gguf", "m-imatrix.gguf"]),
        ("", ["m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "MTP/m-Q4_K_M.gguf"]),
        (":Q8_0", ["m-MTP-Q8_0.gguf", "mtp-Q8_0.gguf", "eagle3-m-Q8_0.gguf"]),
        (":latest", ["m-Q4_K_M.gguf", "m-Q2_K.gguf", "m-Q8_0.gguf"]),
        (":F16", ["m-f16.gguf", "mmproj-f16.gguf", "m-bf16.gguf"]),
        (":Q4_0", ["m_Q4_0.gguf", "m_Q4_0_4_8.gguf", "m_IQ4_0.gguf"]),
        (":Q4_K_M", ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M-imat.gguf"]),
        (":UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf", "m-Q4_K_XL.gguf", "m-UD-Q4_K_M.gguf"]),
        (":Q6_K", ["Q6_K/m.gguf", "Q6_K_L/m.gguf", "Q8_0/m.gguf"]),
    ] {
        let setup = Setup::new(&files);
        setup.fetch(&format!("org/repo{quant}")).unwrap();
        setup.assert_has(files[0]);
        let downloads = setup.downloads();
        assert_eq!(downloads[0], files[0]);
        assert!(downloads[1..].iter().all(|file| file.to_lowercase().starts_with("mtp") && *file != files[0]));
    }
}

#[test]
fn an_error_for_want_of_a_model_names_the_side_files() {
    let side_files = ["eagle3-m-Q8_0.gguf", "imatrix_unsloth.gguf"];
    let with_another_quant = [&side_files[..], &["m-Q4_0.gguf"]].concat();
    for (files, name) in
        [(&side_files[..], "org/repo"), (&side_files, "org/repo:Q8_0"), (&with_another_quant, "org/repo:Q8_0")]
    {
        let message = Setup::new(files).refusal(name, &[]);
        assert!(message.contains(":FILE overrules: eagle3-m-Q8_0.gguf, imatrix_unsloth.gguf"), "{message}");
    }
}

#[test]
fn a_powerinfer_model_comes_with_its_counts() {
    let files = ["activation/activation_0.pt", "activation/activation_1.pt", "m.q4.powerinfer.gguf"];
    let setup = Setup::new(&[&files[..], &["config.json"]].concat());
    assert_eq!(setup.fetch("org/repo").unwrap(), Location::Gguf(setup.snapshot().join(files[2])));
    assert_eq!(setup.downloads(), files);
}

/// Sixteen bytes, which come from the store.
const LARGE: &str = "01234567890.gguf";
/// It comes from the hub itself.
const SMALL: &str = "activation/0.pt";

#[test]
fn a_broken_download_goes_on_from_where_it_stopped() {
    use Fault::*;
    for (faults, starts) in [
        (&[CutShort, CutShort, CutShort][..], &[0, 8, 12, 14][..]),
        (&[CutShort, Page(503), IgnoreRange], &[0, 8, 8]),
        (&[Stall], &[0, 8]),
    ] {
        let setup = Setup::new(&[LARGE]);
        setup.server.state().faults.extend(faults);
        setup.fetch_with("org/repo", Needs::Everything, &[("HF_HUB_DOWNLOAD_TIMEOUT", "3")]).unwrap();
        setup.assert_has(LARGE);
        assert_eq!(setup.starts(), starts, "{faults:?}");
    }
}

#[test]
fn half_a_file_never_passes_for_whole_and_the_next_run_resumes_it() {
    for is_damaged_meanwhile in [false, true] {
        let setup = Setup::new(&[LARGE]);
        setup.server.state().faults.extend([Fault::CutShort, Fault::Page(503), Fault::Page(503), Fault::Page(503)]);
        assert!(setup.refusal("org/repo", &[("HF_HUB_DOWNLOAD_TIMEOUT", "5")]).contains("try again later"));
        assert!(setup.refusal("org/repo", &[OFFLINE]).contains("not wholly"));
        assert_eq!(fs::read_to_string(setup.partial(LARGE)).unwrap(), LARGE[..8]);
        setup.starts();
        if is_damaged_meanwhile {
            fs::write(setup.partial(LARGE), [0; 8]).unwrap();
        }
        setup.fetch("org/repo").unwrap();
        setup.assert_has(LARGE);
        assert_eq!(setup.starts(), if is_damaged_meanwhile { &[8, 0][..] } else { &[8] });
    }
}

#[test]
fn a_file_that_comes_wrong_is_not_kept() {
    for (file, fault) in [(LARGE, Fault::Corrupt), (SMALL, Fault::Corrupt), (LARGE, Fault::Page(200))] {
        let setup = Setup::new(&[LARGE, file]);
        setup.server.state().faults.push_back(fault);
        assert!(setup.refusal("org/repo", &[]).contains(&format!("{file} came with the wrong size or checksum")));
        assert!(!setup.snapshot().join(file).exists() && !setup.partial(file).exists());
        setup.fetch("org/repo").unwrap();
        setup.assert_has(file);
    }
}

#[test]
fn a_hub_that_never_answers_is_given_up() {
    let silent = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let message =
        Setup::new(&[]).refusal("org/repo", &[("HF_ENDPOINT", &endpoint), ("HF_HUB_DOWNLOAD_TIMEOUT", "0.05")]);
    assert!(message.contains("nothing came for 50ms"), "{message}");
}

#[test]
fn two_downloads_at_once_fetch_a_file_once() {
    let setup = Setup::new(&[LARGE]);
    thread::scope(|scope| [(); 2].map(|()| scope.spawn(|| setup.fetch("org/repo").unwrap())).map(drop));
    setup.assert_has(LARGE);
    assert_eq!(setup.downloads(), [LARGE]);
}

#[test]
fn each_failure_names_its_way_out() {
    let setup = Setup::new(&FOLDER_FILES);
    for token in ["", "any"] {
        assert!(setup.refusal("org/typo", &[("HF_TOKEN", token)]).contains("nor a model on the hub: check the name"));
    }
    for (status, expected) in [(200, "not the hub's"), (401, "refuses your token"), (429, "too many"), (503, "later")] {
        setup.server.state().closed = Some(status);
        assert!(setup.refusal("org/repo", &[("HF_TOKEN", "any")]).contains(expected), "{status}");
    }
    setup.server.state().closed = None;
    assert!(setup.refusal("org/repo:Q4_0", &[]).contains("leave out the colon"));
    assert!(setup.refusal("org/repo", &[("HF_ENDPOINT", "no scheme")]).contains("HF_ENDPOINT is not a URL"));
    let file = setup.home.path().join("file");
    fs::write(&file, "").unwrap();
    assert!(setup.refusal("org/repo", &[("HF_HOME", file.to_str().unwrap())]).contains("set HF_HOME"));
    assert!(Setup::new(&["config.json", "pytorch_model.bin"]).refusal("org/repo", &[]).contains("has no weights"));
    assert!(Setup::new(&["config.json", "model.safetensors"]).refusal("org/repo", &[]).contains("no tokenizer.json"));
}
