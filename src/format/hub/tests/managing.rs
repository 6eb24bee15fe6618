//! Looking at a model, updating it and removing it.

use serde_json::json;

use super::preview::{folder, large, serving};
use super::*;
use crate::format::block::Format;
use crate::format::locate::{Found, Preview};
use crate::model::testing::RandomModel;
use crate::model::{Quantisation, Weights};
use crate::plan::{Options, plan};
use crate::runner::Hardware;

const NEWER: &str = "89abcdef0123456789abcdef0123456789abcdef";

fn model(name: &str) -> HubModel {
    HubModel::parse(name).unwrap()
}

fn weights(preview: Preview) -> Result<Weights> {
    Weights::preview(&preview, Quantisation::default())
}

fn pull(setup: &Setup, name: &str) -> Location {
    let progress: Progress = Arc::new(|_: &str, _, _| ());
    setup.hub().pull(&model(name), None, &progress).unwrap()
}

fn remove(setup: &Setup, name: &str) -> Option<u64> {
    let removal = setup.hub().removal(&model(name)).unwrap()?;
    let bytes = removal.bytes;
    removal.carry_out().unwrap();
    Some(bytes)
}

#[test]
fn a_plan_from_the_headers_is_the_plan_from_the_files() {
    let (machine, options) =
        (Hardware::new(None, Some(1)).unwrap().machine, Options { hot_ratio: Some(0.4), ..Options::default() });
    let planned = |weights: &Weights| json!(plan(weights, &machine, &options).unwrap().summary);
    let yardstick = Path::new("models/yardstick");
    let sparse = choice::files_under(yardstick)
        .into_iter()
        .filter(|it| it.starts_with("activation/") || it.starts_with("relu.Q4_0"));
    let sparse: Vec<_> = sparse.map(|name| (fs::read(yardstick.join(&name)).unwrap(), name)).collect();
    let sparse = sparse.iter().map(|(bytes, name)| (name.as_str(), bytes.clone())).collect();
    for files in [vec![("m.gguf", large().to_bytes())], folder(json!({})), sparse] {
        let setup = serving(files);
        let Found::Remote(previewed) = setup.hub().look(&model("org/repo"), false, &weights).unwrap() else { panic!() };
        assert!(
            choice::files_under(&setup.snapshot())
                .iter()
                .all(|it| !choice::is_weights(it) && !it.contains("tokenizer"))
        );
        assert!(setup.server.state().bytes_asked < 1 << 20);

        let local = Weights::open(&setup.fetch("org/repo").unwrap(), Quantisation::default()).unwrap();
        assert_eq!(planned(&previewed), planned(&local));
        let counts = |weights: &Weights| weights.dense_blocks().map(|it| it.firing_counts.clone()).collect::<Vec<_>>();
        assert_eq!(counts(&previewed), counts(&local));
        assert!(matches!(setup.hub().look(&model("org/repo"), false, &weights), Ok(Found::Local(_))));
    }
}

#[test]
fn the_vocabulary_that_quants_share_is_fetched_once() {
    let quant = |format, vocabulary, name: &str| {
        let model = RandomModel { format, vocabulary, ..RandomModel::default() };
        model.writer().string("general.name", name).to_bytes()
    };
    let setup = serving(vec![
        ("a-Q4_0.gguf", quant(Format::Q4_0, 60_000, "short")),
        ("b-Q8_0.gguf", quant(Format::Q8_0, 60_000, "a longer name")),
        ("c-Q5_0.gguf", quant(Format::Q5_0, 50_000, "another vocabulary")),
        ("d-Q2_K.gguf", b"damaged".to_vec()),
    ]);
    let found = setup.hub().look_at_quants(&model("org/repo"), &weights).unwrap();
    let facts = |weights: &Weights| (weights.layers[0].projections[0].format, weights.config.vocab_size);
    let found: Vec<_> = found.iter().map(|quant| quant.read.as_ref().ok().map(facts)).collect();
    assert_eq!(found, [Some((Format::Q4_0, 60_000)), Some((Format::Q8_0, 60_000)), Some((Format::Q5_0, 50_000)), None]);
    let requests = |file| setup.server.state().downloads.iter().filter(|(name, _)| name == file).count();
    assert!(requests("b-Q8_0.gguf") == 2 && requests("a-Q4_0.gguf") > 2);
}

#[test]
fn a_download_that_the_disk_cannot_hold_does_not_start() {
    let setup = Setup::new(&["m.gguf"]);
    setup.server.state().claimed_size = Some(1 << 60);
    assert!(setup.refusal("org/repo", &[]).contains("free some space"));
    assert_eq!(setup.downloads(), [""; 0]);
}

#[test]
fn a_pull_fetches_only_what_a_newer_commit_has_changed() {
    let setup = Setup::new(&FOLDER_FILES);
    let first = pull(&setup, "org/repo");
    assert_eq!((setup.downloads().len(), pull(&setup, "org/repo"), setup.downloads().len()), (4, first.clone(), 0));
    setup.server.state().newer_commit = Some(NEWER);
    setup.server.state().files.insert("config.json".into(), b"newer".to_vec());
    assert_eq!(setup.fetch("org/repo").unwrap(), first);
    let newer = pull(&setup, "org/repo");
    assert_eq!(fs::read(newer.path().join("config.json")).unwrap(), b"newer");
    assert_eq!((setup.downloads(), setup.fetch("org/repo").unwrap()), (vec!["config.json".into()], newer));

    // The blobs that both commits share count once.
    assert_eq!(remove(&setup, "org/repo"), Some((FOLDER_FILES.concat() + "newer").len() as u64));
    assert!(!setup.repository().exists() && remove(&setup, "org/repo").is_none());
}

#[test]
#[cfg(unix)]
fn a_removal_leaves_other_quants_and_the_blobs_of_other_revisions() {
    let setup = Setup::new(&["m-Q4_0.gguf", "m-Q8_0.gguf", "activation/activation_0.pt"]);
    let [small, large] = ["org/repo:Q4_0", "org/repo:Q8_0"].map(|name| pull(&setup, name));
    let branch = setup.repository().join("snapshots").join(NEWER);
    fs::create_dir_all(&branch).unwrap();
    fs::write(setup.repository().join("refs/early"), NEWER).unwrap();
    std::os::unix::fs::symlink(fs::read_link(large.path()).unwrap(), branch.join("m-Q8_0.gguf")).unwrap();

    assert!(setup.hub().removal(&model("org/repo")).is_err_and(|error| error.to_string().contains("several")));
    assert_eq!(remove(&setup, "org/repo:Q4_0"), Some("m-Q4_0.gguf".len() as u64));
    assert!(!small.path().exists() && setup.hub().find_cached(&model("org/repo:Q8_0")).is_some());
    assert_eq!(remove(&setup, "org/repo:Q8_0"), Some(0));
    assert!(!large.path().exists() && branch.join("m-Q8_0.gguf").exists());
}

#[test]
fn a_download_that_was_given_up_can_be_removed() {
    let setup = Setup::new(&["m.gguf"]);
    fs::create_dir_all(setup.repository().join("blobs")).unwrap();
    fs::write(setup.partial("m.gguf"), "m.g").unwrap();
    assert_eq!(remove(&setup, "org/repo"), Some(3));
}

#[test]
fn a_name_means_to_a_removal_what_it_means_to_a_run() {
    let setup = Setup::new(&["m-Q4_K_M.gguf", "m-Q4_0.gguf", "m-UD-Q8_0.gguf", "m-Q8_0.gguf"]);
    let usual = pull(&setup, "org/repo");
    setup.server.state().newer_commit = Some(NEWER);
    let others = ["org/repo:Q4_0", "org/repo:UD-Q8_0"].map(|name| pull(&setup, name));
    assert_eq!(remove(&setup, "org/repo:Q8_0"), None);
    assert_eq!(remove(&setup, "org/repo"), Some("m-Q4_K_M.gguf".len() as u64));
    assert!(!usual.path().exists() && others.iter().all(|other| other.path().exists()));
}

#[test]
fn a_removal_spares_the_revisions_that_other_programs_fetched() {
    let setup = Setup::new(&["m.gguf"]);
    let tagged = pull(&setup, "org/repo");
    fs::copy(setup.repository().join("refs/main"), setup.repository().join("refs/v1")).unwrap();
    setup.server.state().newer_commit = Some(NEWER);
    let newest = pull(&setup, "org/repo");
    let pinned = setup.repository().join("snapshots").join("f".repeat(40)).join("m.gguf");
    fs::create_dir_all(pinned.parent().unwrap()).unwrap();
    fs::write(&pinned, "pinned").unwrap();
    remove(&setup, "org/repo").unwrap();
    assert!(!newest.path().exists() && tagged.path().exists() && pinned.exists());
}

#[test]
fn an_mtp_head_comes_with_the_first_quant_and_goes_with_the_last() {
    let setup = Setup::new(&["m-Q4_0.gguf", "m-Q8_0.gguf", "mtp-m-F16.gguf", "mtp-other-F16.gguf"]);
    for quant in ["Q4_0", "Q8_0"] {
        setup.fetch(&format!("org/repo:{quant}")).unwrap();
    }
    assert_eq!(setup.downloads(), ["m-Q4_0.gguf", "mtp-m-F16.gguf", "m-Q8_0.gguf"]);
    remove(&setup, "org/repo:Q4_0").unwrap();
    setup.assert_has("mtp-m-F16.gguf");
    remove(&setup, "org/repo:Q8_0").unwrap();
    assert!(!setup.snapshot().exists());
}
