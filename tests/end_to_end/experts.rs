//! The small trained mixture of experts, and models that RAM does not hold.

use crate::gpu::{has_lavapipe, on_lavapipe};
use crate::support::*;

const MIXTURE: &str = "models/yardstick/moe.Q4_0.gguf";
/// By `llama-perplexity`, as in `eval`.
const PERPLEXITY: f64 = 17.1168;

fn perplexity(flags: &str) -> String {
    format!("eval perplexity {MIXTURE} -f {TEXT} -c 128 --chunks 1 {flags}")
}

#[test]
fn perplexity_is_llama_cpps_from_ram_from_disk_and_through_a_small_cache() {
    for flags in ["", "--ram-budget 4MiB"] {
        assert_near(&on_cpu(&perplexity(flags)).json(), "perplexity", PERPLEXITY, 0.01);
    }
    if has_lavapipe() {
        assert_near(
            &on_lavapipe(&perplexity("--hot-ratio 0.15 --lanes direct")).json(),
            "perplexity",
            PERPLEXITY,
            0.01,
        );
    }
}

#[test]
fn bench_reports_hits_and_each_tiers_bytes() {
    let bench = |flags| on_cpu(&format!("bench {MIXTURE} -c 64 --prompt-tokens 0 -n 64 -r 1 {flags}")).json();
    let (small, large) = (bench("--hot-ratio 0.1 --ram-budget 4MiB"), bench("--hot-ratio 0.5"));
    let hits = [&small, &large].map(|report| number(report, "expert_hit_rate"));
    assert!(0.1 < hits[0] && hits[0] < hits[1] && hits[1] < 1.0, "{hits:?}");
    // Eight experts in each of four layers, with 96 rows of 256 weights' worth and `down` padded to 32 bytes a row.
    let routed = 8.0 * 4.0 * (64.0 * 144.0 + 256.0 * 32.0);
    assert_near(&large, "cold_bytes_per_token", (1.0 - hits[1]) * routed, 1e-6);
    assert!(number(&large, "hot_bytes_per_token") > hits[1] * routed && large["disk_bytes_per_token"].is_null());
    // The file has no padding, and each expert takes a read for each of its matrices.
    let missed = 8.0 * 4.0 * (1.0 - number(&small, "ram_hit_rate"));
    assert_near(&small, "disk_reads_per_token", 3.0 * missed, 1e-6);
    assert_near(&small, "disk_bytes_per_token", 3.0 * 32.0 * 144.0 * missed, 1e-6);
}

#[test]
fn a_plan_says_what_is_on_disk_and_a_dense_model_cannot_be() {
    for (model, selector) in [(MIXTURE, "router"), (RELU, "classifier")] {
        let plan = on_cpu(&format!("plan {model} -c 64 --ram-budget 6MiB")).json();
        assert!(number(&plan, "host_bytes") <= f64::from(6 << 20) && number(&plan, "disk_bytes") > 0.0, "{plan}");
        assert!(plan["selector"] == selector && plan["notes"][0].as_str().unwrap().contains("from disk"), "{plan}");
    }
    on_cpu(&format!("plan {DENSE} -c 64 --ram-budget 1MiB")).fails(1, "RAM budget");
}

#[test]
fn a_mixture_is_not_prepared() {
    let folder = tempfile::tempdir().unwrap();
    on_cpu(&format!("prepare {MIXTURE}")).flag("-o", folder.path().join("out.gguf")).fails(1, "run it as it is");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
