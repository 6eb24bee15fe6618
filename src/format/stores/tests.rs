//! The stores as Ollama's FAQ and LM Studio's page on importing lay them out.

use std::fs;

use serde_json::{Value, json};

use super::*;

fn write(path: &Path, content: impl ToString) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content.to_string()).unwrap();
    path.into()
}

fn manifest(layers: &[(&str, &str)]) -> Value {
    let layer = |(kind, hex): &(&str, &str)| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{hex}"), "size": 1});
    json!({"schemaVersion": 2, "layers": layers.iter().map(layer).collect::<Vec<_>>()})
}

fn add_to_ollama(store: &Path, manifest_path: &str, hex: &str) -> Option<Location> {
    write(&store.join(manifest_path), manifest(&[("template", "ff"), ("model", hex), ("projector", "ee")]));
    Some(Location::Gguf(write(&store.join("blobs").join(format!("sha256-{hex}")), "weights")))
}

#[test]
fn ollamas_store_is_found_on_each_system() {
    let root = tempfile::tempdir().unwrap();
    let [home, service, moved] = ["home", "service", "moved"].map(|name| root.path().join(name));
    let path = "manifests/registry.ollama.ai/library/llama3.2/latest";
    let (of_service, of_variable) = (add_to_ollama(&service, path, "0a"), add_to_ollama(&moved, path, "0b"));
    let find = |variable: Option<&Path>, service| {
        Stores::new(&home, variable.map(Into::into), service).in_ollama("llama3.2").unwrap()
    };
    // Linux has the service. macOS and Windows have only the user's folder.
    assert_eq!([find(None, Some(&*service)), find(None, None)], [of_service, None]);
    let of_user = add_to_ollama(&home.join(".ollama/models"), path, "0c");
    assert_eq!([find(None, None), find(Some(&moved), Some(&service))], [of_user, of_variable]);
}

#[test]
fn ollamas_models_go_by_its_own_names() {
    let root = tempfile::tempdir().unwrap();
    let (store, stores) = (root.path(), Stores::new(root.path(), Some(root.path().into()), None));
    let expected = [
        ("hf.co/org/repo:Q4_K_M", add_to_ollama(store, "manifests/hf.co/org/repo/Q4_K_M", "01")),
        ("me/tuned:latest", add_to_ollama(store, "manifests/registry.ollama.ai/me/tuned/latest", "02")),
        ("qwen3:8b", add_to_ollama(store, "manifests-v2/ollama.com/library/qwen3/8b", "03")),
        ("two:latest", add_to_ollama(store, "blobs/sha256-aa", "04")),
    ];
    let forms =
        [json!({"digest": "sha256:bb", "format": "safetensors"}), json!({"digest": "sha256:aa", "format": "gguf"})];
    write(&store.join("manifests-v2/ollama.com/library/two/latest"), json!({"manifests": forms}));
    // The newer layout wins.
    add_to_ollama(store, "manifests/registry.ollama.ai/library/qwen3/8b", "05");
    for (name, layers, cause) in [
        ("lora", &[("model", "01"), ("adapter", "02")][..], "adapter"),
        ("cloud", &[], "not one GGUF"),
        ("gone", &[("model", "99")], "ollama pull gone:latest"),
        ("escape", &[("model", "01/../sha256-02")], "missing"),
    ] {
        write(&store.join(format!("manifests/registry.ollama.ai/library/{name}/latest")), manifest(layers));
        assert!(stores.in_ollama(name).unwrap_err().to_string().contains(cause), "{name}");
    }
    assert_eq!(stores.ollama_models(), expected.clone().map(|(name, location)| (name.into(), location.unwrap())));
    assert_eq!(stores.in_ollama("Me/Tuned").unwrap(), expected[1].1);
    assert_eq!(stores.in_ollama("qwen3").unwrap(), None);
}

#[test]
fn lm_studios_store_follows_its_pointer_and_its_settings() {
    let root = tempfile::tempdir().unwrap();
    let (home, model) = (root.path(), HubModel::parse("org/repo").unwrap());
    let assert_is_found_in = |store: &str| {
        let file = write(&home.join(store).join("org").join("repo").join("m-Q8_0.gguf"), "weights");
        assert_eq!(Stores::new(home, None, None).in_lm_studio(&model), Some(Location::Gguf(file)), "{store}");
    };
    assert_is_found_in(".lmstudio/models");
    assert_is_found_in(".cache/lm-studio/models");
    write(&home.join(".lmstudio-home-pointer"), format!("{}\r\n", home.join("moved").display()));
    assert_is_found_in("moved/models");
    write(&home.join("moved/settings.json"), json!({"language": "en", "downloadsFolder": home.join("disk")}));
    assert_is_found_in("disk");
}

#[test]
fn only_lm_studios_whole_gguf_models_count() {
    let root = tempfile::tempdir().unwrap();
    let store = root.path().join(".lmstudio/models");
    for file in [
        "org/repo/m-Q4_K_M.gguf",
        "org/repo/m-Q8_0.gguf",
        "org/repo/mmproj-F16.gguf",
        "org/repo/downloading_m-Q6_K.gguf.part",
        "org/split/m-00001-of-00002.gguf",
        "org/mlx/model.safetensors",
        "org/mlx/config.json",
        "org/mlx/tokenizer.json",
    ] {
        write(&store.join(file), "");
    }
    let stores = Stores::new(root.path(), None, None);
    let find = |name| stores.in_lm_studio(&HubModel::parse(name).unwrap());
    assert_eq!(find("org/repo:q8_0"), Some(Location::Gguf(store.join("org").join("repo").join("m-Q8_0.gguf"))));
    assert_eq!(["org/repo:Q6_K", "org/split", "org/mlx"].map(find), [None, None, None]);
    assert_eq!(stores.lm_studio_models().iter().filter(|model| stores.in_lm_studio(model).is_some()).count(), 4);
}
