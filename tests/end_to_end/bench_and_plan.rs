use crate::support::*;

#[test]
fn bench_reports_speed_traffic_and_bandwidth() {
    let report = on_cpu(&format!("bench {DENSE} --prompt-tokens 16 -n 8 -r 2")).json();
    let speeds = ["decode_tokens_per_second", "prompt_tokens_per_second", "load_seconds", "bandwidth_share"];
    assert!(speeds.iter().all(|field| number(&report, field) > 0.0), "{report}");
    assert!(report["device"].is_string() && report["decode_spread"].is_number(), "{report}");
    assert_eq!(report["vram_peak_bytes"], 0);
    // With no hot unit, a token reads three Q4_0 matrices of 1,792 × 256 in each of two layers.
    assert_near(&report, "cold_bytes_per_token", (2 * 3 * 1792 * 256 / 32 * 18).into(), 0.001);
}

#[test]
fn sequences_that_decode_at_once_share_each_read_of_the_weights() {
    let call = |flags| on_cpu(&format!("bench {DENSE} -c 8 --prompt-tokens 4 -n 3 --depth 70 -r 2 {flags}"));
    let (alone, together) = (call("").json(), call("--parallel 4").json());
    assert_near(&together, "cold_bytes_per_token", number(&alone, "cold_bytes_per_token") / 4.0, 1e-9);
    assert_eq!(together["parallel"], 4);
    assert!(call("--parallel 0").exits(2).1.contains("from 1 to 256"));
}

#[test]
fn a_test_of_no_tokens_is_skipped() {
    let report = on_cpu(&format!("bench {DENSE} --prompt-tokens 0 -n 2 -r 1")).json();
    assert!(report["prompt_tokens_per_second"].is_null() && report["decode_spread"].is_null(), "{report}");
    let (table, _) = on_cpu(&format!("bench {DENSE} --prompt-tokens 4 -n 0 -r 1")).exits(0);
    assert!(table.contains("prompt") && !table.contains("decode"), "{table}");
}

#[test]
fn the_context_grows_and_the_text_repeats_to_fit() {
    let call = on_cpu(&format!("bench {DENSE} -c 8 --depth 20 --prompt-tokens 6 -n 10 -r 2"));
    let (_, stderr) = call.flag("--text", file("one two").path()).exits(0);
    assert!(stderr.contains("context of 30 "), "{stderr}");
}

#[test]
fn decoding_follows_the_text_from_the_depth() {
    let picked = |flags: &str| number(&on_cpu(&format!("bench {RELU} -n 4 {flags}")).json(), "picked");
    let start = picked("--prompt-tokens 0 -r 1");
    assert!((picked("--prompt-tokens 1 -r 3") - start).abs() < 1e-9);
    assert!((picked("--prompt-tokens 0 -r 1 --depth 8") - start).abs() > 1e-4);
}

#[test]
fn plan_names_the_selector_and_the_tiers() {
    let plan = on_cpu(&format!("plan {RELU} --hot-ratio 0.3")).json();
    assert_eq!((&plan["selector"], &plan["lanes"][0]), (&"classifier".into(), &"cpu".into()));
    assert_eq!(["vram_bytes", "disk_bytes"].map(|field| number(&plan, field)), [0.0; 2]);
    assert!(number(&plan, "host_bytes") > 0.0);
    assert_near(&plan, "hot_ratio", 0.3, 0.05);
    assert_eq!(on_cpu(&format!("plan -m {RELU} --exact")).json()["selector"], "all");
}

#[test]
fn a_note_is_said_once() {
    let (_, stderr) = on_cpu(&format!("bench {DENSE} --prompt-tokens 2 -n 2 --threshold 0.3")).exits(0);
    assert_eq!(stderr.matches("the threshold has no effect").count(), 1, "{stderr}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_small_model_is_planned_in_a_small_address_space() {
    let cache = tempfile::tempdir().unwrap();
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", "ulimit -v 2000000 && exec \"$@\"", "sh", env!("CARGO_BIN_EXE_emberline")]);
    shell.args(["plan", DENSE, "--device", "cpu", "-t", "2"]).env("EMBERLINE_CACHE", cache.path());
    let output = shell.output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("tokens/s"), "{output:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_note_says_when_the_cpu_is_used_for_want_of_a_driver() {
    for (words, says) in [("plan", true), ("run -p a -n 1", true), ("plan --device cpu", false)] {
        let mut call = emberline(&format!("{words} {DENSE} -t 2"));
        call.command.env("VK_DRIVER_FILES", "none.json").env("VK_ICD_FILENAMES", "none.json");
        let (_, stderr) = call.exits(0);
        assert_eq!(stderr.contains("note: no GPU driver was found, so the CPU runs the model"), says, "{stderr}");
    }
}
