//! The families whose layers differ most from Llama's, against the logits of `transformers`.

use super::batches::run_staggered;
use super::disk::with_ram;
use super::experts::as_floats;
use super::families::{ALLOWED, Case, partly_cold};
use super::guesses::{verifying, worst_error};
use super::pages::engine;
use super::*;
use crate::model::{Expert, Matrix};
use crate::plan::SideBySide;

const DENSE: [&str; 8] = ["granite", "gemma3", "gemma4", "gemma4-e", "gemma4-512", "mistral3", "phi3", "muse-glimmer"];
const MIXTURES: [&str; 9] = [
    "granite-moe",
    "gemma4-moe",
    "gpt-oss",
    "glm4-moe",
    "minimax-m2",
    "glm4-moe-lite",
    "deepseek-v2",
    "deepseek-v3",
    "nemotron-h-moe",
];
/// The first has activations past the range of f16, and the second has experts that are stored transposed.
const UNCONVERTED: [&str; 2] = ["gemma3-loud", "gpt-oss-bf16"];
/// Between them, these have every kind of cache, mixer and mixture.
const VARIED: [&str; 5] = ["gemma4-e", "gemma4-moe", "gpt-oss", "deepseek-v3", "nemotron-h-moe"];

fn every_case() -> impl Iterator<Item = Case> {
    let converted = DENSE.into_iter().chain(MIXTURES).flat_map(|name| [Case::folder(name), Case::gguf(name)]);
    converted.chain(UNCONVERTED.map(Case::folder))
}

/// Products of quantised weights round their inputs to 8 bits, so MXFP4 experts are decoded for a close comparison.
fn with_float_experts(mut case: Case) -> Case {
    let decoded = |matrix: &Matrix| as_floats(matrix, |_, value| value);
    for moe in case.weights.layers.iter_mut().filter_map(|layer| layer.moe.as_mut()) {
        if moe.experts[0].gate.format.is_quantised() {
            let expert = |it: &Expert| Expert {
                gate: decoded(&it.gate),
                up: it.up.as_ref().map(decoded),
                down: decoded(&it.down),
            };
            moe.experts = moe.experts.iter().map(expert).collect();
        }
    }
    case
}

#[test]
fn each_matches_transformers_on_the_cpu() {
    for case in every_case().map(with_float_experts) {
        case.check(cpu(), &Options::default());
        case.check(cpu(), &Options { hot_ratio: Some(0.6), ..Options::default() });
    }
}

#[test]
fn each_matches_transformers_on_the_gpu() {
    let Some(mut hardware) = gpu() else { return };
    for case in every_case().map(with_float_experts) {
        hardware = case.check(hardware, &Options::default());
    }
}

#[test]
fn each_kind_of_layer_matches_transformers_in_every_lane() {
    let Some(mut hardware) = gpu() else { return };
    for case in VARIED.map(Case::gguf).map(with_float_experts) {
        for (lanes, hot_ratio) in [(&[Lane::Staged][..], 0.7), (&[Lane::Cpu], 0.0), (&[Lane::Direct, Lane::Cpu], 0.7)] {
            hardware = case.check(hardware, &Options { hot_ratio: Some(hot_ratio), ..partly_cold(lanes) });
        }
    }
}

#[test]
fn experts_of_every_kind_give_the_same_bits_from_disk() {
    for case in ["gpt-oss", "gpt-oss-bf16", "nemotron-h-moe", "gemma4-moe"].map(Case::folder) {
        let logits = |options: &Options| load(cpu(), &case.weights, options).feed(&case.tokens).unwrap().to_vec();
        let from_disk = with_ram(&case.weights, &cpu(), 0.0, Options::default());
        assert_eq!(logits(&from_disk), logits(&Options::default()), "{:?}", case.path);
    }
}

#[test]
fn mxfp4_safetensors_give_the_bits_of_their_gguf() {
    let [folder, file] = [Case::folder("gpt-oss"), Case::gguf("gpt-oss")];
    let packed = |case: &Case| -> Vec<Vec<u8>> {
        let experts = case.weights.layers.iter().flat_map(|layer| layer.moe.as_ref().unwrap().experts.iter());
        experts.flat_map(Expert::matrices).map(|matrix| matrix.read_rows(0..matrix.rows).unwrap()).collect()
    };
    assert_eq!(packed(&folder), packed(&file));
    assert_eq!(folder.weights.contents.type_bytes["MXFP4"], file.weights.contents.type_bytes["MXFP4"]);
    for hardware in [cpu()].into_iter().chain(gpu()) {
        let logits = load(hardware, &folder.weights, &Options::default()).feed(&folder.tokens).unwrap().to_vec();
        let error = error(&logits, &folder.logits[folder.logits.len() - logits.len()..]);
        assert!(error < QUANTISED_ERROR, "{error}");
    }
}

#[test]
fn a_text_takes_the_long_rotations_only_while_it_is_long() {
    for (location, file) in [(Location::Folder as fn(_) -> _, ""), (Location::Gguf, "model.gguf")] {
        let (short, long) = (Case::new("phi3", location, &["short_logits"], file), Case::folder("phi3"));
        let mut evaluator = load(cpu(), &short.weights, &Options::default());
        let last = |case: &Case| case.logits[case.logits.len() - case.weights.config.vocab_size..].to_vec();
        // The original context is 32 tokens.
        assert!(error(evaluator.feed(&short.tokens[..32]).unwrap(), &last(&short)) < ALLOWED);
        assert!(error(evaluator.feed(&short.tokens[32..]).unwrap(), &last(&long)) < ALLOWED);
        evaluator.rewind(31);
        assert!(error(evaluator.feed(&short.tokens[31..32]).unwrap(), &last(&short)) < ALLOWED);
    }
}

#[test]
fn company_and_guesses_change_no_bit_on_the_cpu() {
    for weights in VARIED.map(|name| Case::gguf(name).weights) {
        for cache_type in [CacheType::F16, CacheType::Q8_0] {
            let side_by_side = SideBySide { sequences: 7, tokens: 128 };
            let options = Options { cache_type, side_by_side, ..Options::default() };
            let [alone, together] =
                [8, 1].map(|stagger| run_staggered(&mut engine(cpu(), &weights, &options), stagger));
            assert_eq!([alone.1, together.1], [1, 7], "{}", weights.contents.family);
            assert!(alone.0 == together.0, "{}", weights.contents.family);
            assert_eq!(worst_error(&mut engine(cpu(), &weights, &verifying(options)), 2, &[8, 2, 1, 5, 1], 1), 0.0);
        }
    }
}

#[test]
fn sequences_and_guesses_share_a_pass_on_the_gpu() {
    let Some(mut hardware) = gpu() else { return };
    for weights in VARIED.map(|name| with_float_experts(Case::gguf(name)).weights) {
        let mut engine =
            engine(hardware, &weights, &verifying(Options { cache_type: CacheType::Q8_0, ..Options::default() }));
        let error = worst_error(&mut engine, 2, &[4, 1, 3, 1], 1);
        assert!(error < ALLOWED, "{}: {error}", weights.contents.family);
        hardware = engine.runner.into_hardware();
    }
}

#[test]
fn latent_attention_caches_only_the_latent_and_shared_layers_cache_nothing() {
    let page_bytes = |name| -> Vec<usize> {
        let plan = crate::plan::plan(&Case::gguf(name).weights, &cpu().machine, &Options::default()).unwrap();
        plan.cache.layers.iter().map(|layer| layer.page_bytes / crate::plan::PAGE_TOKENS / 2).collect()
    };
    // The CPU pads a latent of 32 and a rotated key of 8 to whole groups.
    assert_eq!(page_bytes("deepseek-v2"), [64, 64]);
    assert_eq!(page_bytes("gemma4-e"), [64, 64, 64, 0, 0]);
}

#[test]
#[ignore = "needs cooperative matrices: .ci/run gives it a lavapipe that has them"]
fn large_activations_sinks_and_latents_match_transformers_on_matrix_units() {
    let mut hardware = with_gpu(Gpu::open_with_matrix_units());
    for case in ["gemma3-loud", "gemma4-moe", "gpt-oss-bf16", "deepseek-v3"].map(Case::folder) {
        hardware = case.check(hardware, &Options::default());
    }
}
