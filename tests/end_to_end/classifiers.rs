//! The classifiers that `prepare` fits, on a text that it did not see.

use serde_json::Value;

use crate::support::*;

fn kl(model: &str, flags: &str) -> Call {
    on_cpu(&format!("eval kl {model} -f {TEXT} -c 256 --chunks 2 {flags}"))
}

#[test]
fn refitted_classifiers_keep_the_energy_within_their_budget() {
    let folder = tempfile::tempdir().unwrap();
    let prepared = folder.path().join("prepared.gguf");
    let found = on_cpu(&format!("prepare {RELU} --refit --tokens 4096")).flag("-o", &prepared).json();
    let layers: &Vec<Value> = found["layers"].as_array().unwrap();
    assert!(layers.iter().all(|layer| number(layer, "recall") > 0.9), "{found}");
    // Q4_0, over 512 inputs and 1,792 neurons.
    let bytes = layers.iter().map(|layer| number(layer, "rank")).sum::<f64>() * (512.0 + 1792.0) * 18.0 / 32.0;
    assert!(bytes <= 0.1 * (number(&found, "file_bytes") - bytes), "{found}");

    let report = kl("", "").arg(&prepared).json();
    assert!(number(&report, "energy_kept") >= 0.997 && number(&report, "picked") <= 0.2, "{report}");
    assert_near(&report, "perplexity", number(&report, "exact_perplexity"), 0.015);
}

#[test]
fn a_models_own_classifiers_are_scored_as_they_run() {
    let folder = tempfile::tempdir().unwrap();
    let found = on_cpu(&format!("prepare {RELU} --text {TEXT}")).flag("-o", folder.path().join("out.gguf")).json();
    let layers = found["layers"].as_array().unwrap();
    let mean = |field| layers.iter().map(|layer| number(layer, field)).sum::<f64>() / layers.len() as f64;
    let report = on_cpu(&format!("eval kl {RELU} -f {TEXT} -c 128")).json();
    assert_near(&report, "picked", mean("picked"), 0.1);
    assert_near(&report, "energy_kept", mean("energy_kept"), 0.01);
}

#[test]
fn an_adaptive_threshold_lies_between_the_plain_one_and_a_lower() {
    let [plain, adaptive, lower] =
        ["", "--adaptive-threshold", "--threshold 0.269"].map(|flags| number(&kl(RELU, flags).json(), "picked"));
    assert!(plain + 0.005 < adaptive && adaptive + 0.005 < lower, "{plain} {adaptive} {lower}");
    kl(RELU, "--adaptive-threshold --exact").exits(2);
    assert!(on_cpu(&format!("plan {DENSE} --adaptive-threshold")).exits(0).1.contains("no effect"));
}
