//! A tiny model of each family against the logits of `transformers`. tests/families/make.py made both.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;

use super::experts::as_floats;
use super::*;
use crate::model::Down;

pub(super) const ALLOWED: f32 = 1e-3;
const FOLDERS: [&str; 11] = [
    "llama2",
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "smollm3",
    "falcon-7b",
    "falcon-40b",
    "llama-relu",
    "falcon-relu",
    "opt",
];
const CONVERTED: [&str; 8] = ["llama2", "llama3", "mistral", "qwen2", "qwen3", "smollm3", "falcon-7b", "falcon-40b"];
const POWERINFER: [&str; 3] = ["powerinfer-bamboo", "powerinfer-falcon", "powerinfer-opt"];
const MIXTURES: [&str; 5] = ["mixtral", "qwen2-moe", "qwen3-moe", "mixtral-relu", "turbosparse"];
const CONVERTED_MIXTURES: [&str; 3] = ["mixtral", "qwen2-moe", "qwen3-moe"];

pub(super) struct Case {
    pub path: PathBuf,
    pub weights: Weights,
    pub tokens: Vec<u32>,
    /// After each of the last tokens.
    pub logits: Vec<f32>,
}

impl Case {
    pub(super) fn folder(name: &str) -> Self {
        Self::new(name, Location::Folder, &["logits"], "")
    }

    pub(super) fn gguf(name: &str) -> Self {
        Self::new(name, Location::Gguf, &["gguf_logits", "logits"], "model.gguf")
    }

    pub(super) fn new(name: &str, location: fn(PathBuf) -> Location, logits: &[&str], file: &str) -> Self {
        let folder = Path::new("tests/families").join(name);
        let bytes = fs::read(folder.join("reference.safetensors")).unwrap();
        let reference = SafeTensors::deserialize(&bytes).unwrap();
        let logits = logits.iter().find_map(|name| reference.tensor(name).ok()).unwrap();
        Self {
            weights: Weights::open(&location(folder.join(file)), Quantisation::None).unwrap(),
            path: folder.join(file),
            tokens: bytemuck::pod_collect_to_vec(reference.tensor("tokens").unwrap().data()),
            logits: bytemuck::pod_collect_to_vec(logits.data()),
        }
    }

    /// The same weights, but V starts a piece of its own, and a neuron's rows need a kernel each.
    fn with_mixed_formats(mut self) -> Self {
        for layer in &mut self.weights.layers {
            let (Down::ByOutput(down) | Down::ByNeuron(down)) = &mut layer.dense.as_mut().unwrap().down;
            for matrix in [&mut layer.projections[2], down] {
                *matrix = as_floats(matrix, |_, value| value);
            }
        }
        self
    }

    /// As a prompt in two parts and then decoding, and as one prompt.
    pub(super) fn check(&self, hardware: Hardware, options: &Options) -> Hardware {
        // Matrix units round a prompt's activations to f16.
        let rounds = hardware.gpu.as_ref().is_some_and(|gpu| gpu.tuning.has_half_inputs());
        let mut evaluator = load(hardware, &self.weights, options);
        let expected: Vec<_> = self.logits.chunks(evaluator.vocab_size()).collect();
        let (prompt, decoded) = self.tokens.split_at(self.tokens.len() + 1 - expected.len());
        evaluator.feed(&prompt[..30]).unwrap();
        let steps = [&prompt[30..]].into_iter().chain(decoded.chunks(1)).zip(&expected);
        let mut errors: Vec<_> = steps.map(|(step, expected)| error(evaluator.feed(step).unwrap(), expected)).collect();
        evaluator.rewind(0);
        errors.push(error(evaluator.feed(&self.tokens).unwrap(), expected[expected.len() - 1]));
        let allowed = if rounds { FLOAT_ERROR } else { ALLOWED };
        assert!(errors.iter().all(|&error| error < allowed), "{:?}: {errors:?}, with {options:?}", self.path);
        evaluator.into_hardware()
    }
}

pub(super) fn partly_cold(lanes: &[Lane]) -> Options {
    Options { hot_ratio: Some(0.34), lanes: Some(lanes.into()), ..Options::default() }
}

#[test]
fn every_family_matches_transformers_on_the_cpu() {
    let files = CONVERTED.into_iter().chain(POWERINFER).map(Case::gguf);
    for case in FOLDERS.into_iter().map(Case::folder).chain(files) {
        case.check(cpu(), &Options::default());
        case.check(cpu(), &Options { hot_ratio: Some(0.34), ..Options::default() });
    }
}

#[test]
fn every_family_matches_transformers_on_the_gpu() {
    let Some(mut hardware) = gpu() else { return };
    for case in FOLDERS.into_iter().map(Case::folder).chain(CONVERTED.map(Case::gguf)) {
        hardware = case.check(hardware, &Options::default());
    }
}

#[test]
fn every_kind_of_neuron_and_bias_matches_transformers_in_every_lane() {
    let Some(mut hardware) = gpu() else { return };
    for case in ["qwen3", "falcon-40b", "opt"].map(|name| Case::folder(name).with_mixed_formats()) {
        for lane in Lane::ALL {
            hardware = case.check(hardware, &partly_cold(&[lane]));
        }
    }
    for case in POWERINFER.map(Case::gguf) {
        hardware = case.check(hardware, &Options::default());
        for lane in Lane::ALL {
            hardware = case.check(hardware, &partly_cold(&[lane]));
        }
        hardware = case.with_mixed_formats().check(hardware, &partly_cold(&Lane::ALL));
    }
}

#[test]
fn every_mixture_matches_transformers() {
    let mut gpu = gpu();
    for case in MIXTURES.into_iter().map(Case::folder).chain(CONVERTED_MIXTURES.map(Case::gguf)) {
        case.check(cpu(), &Options::default());
        case.check(cpu(), &Options { hot_ratio: Some(0.6), ..Options::default() });
        gpu = gpu.map(|gpu| case.check(gpu, &Options::default()));
    }
}

#[test]
fn a_mixture_with_a_shared_expert_matches_transformers_in_every_lane_at_any_cache_size() {
    let (Some(mut hardware), case) = (gpu(), Case::gguf("qwen2-moe")) else { return };
    // The shared expert is a third of the bytes, and is hot first. Then one layer has slots, and then both.
    for (lanes, hot_ratio) in LANE_SETS.iter().flat_map(|&lanes| [0.0, 0.2, 0.5, 0.7].map(|ratio| (lanes, ratio))) {
        hardware = case.check(hardware, &Options { hot_ratio: Some(hot_ratio), ..partly_cold(lanes) });
    }
}

#[test]
fn dense_layers_among_mixtures_match_transformers_in_every_lane_and_from_disk() {
    let mut gpu = gpu();
    for name in ["qwen2-moe-dense-first", "qwen3-moe-alternating"] {
        let case = Case::folder(name);
        assert!(case.weights.layers[0].moe.is_none() && case.weights.layers[1].moe.is_some());
        case.check(cpu(), &Options::default());
        case.check(cpu(), &super::disk::with_ram(&case.weights, &cpu(), 0.0, Options::default()));
        gpu = gpu.map(|gpu| case.check(gpu, &Options::default()));
        // At the first ratio the dense layers are partly cold, and at the second only experts are.
        for (lanes, hot_ratio) in LANE_SETS.iter().flat_map(|&lanes| [0.15, 0.8].map(|ratio| (lanes, ratio))) {
            gpu = gpu.map(|gpu| case.check(gpu, &Options { hot_ratio: Some(hot_ratio), ..partly_cold(lanes) }));
        }
    }
}

#[test]
fn a_bias_of_the_gate_follows_its_neuron_to_disk() {
    let case = Case::gguf("powerinfer-opt");
    for hardware in [cpu()].into_iter().chain(gpu()) {
        let options = super::disk::with_ram(
            &case.weights,
            &hardware,
            0.0,
            Options { hot_ratio: Some(0.0), ..Options::default() },
        );
        case.check(hardware, &options);
    }
}

#[test]
fn a_neuron_with_no_up_row_has_its_down_row_read_only_if_it_fires() {
    let Case { weights, tokens, .. } = Case::gguf("powerinfer-opt");
    let all_bytes = 2.0 * 96.0 * 2.0 * Format::F16.packed_bytes(64) as f64;
    let mut read = Vec::new();
    for (hardware, lane) in Lane::ALL.into_iter().filter_map(|lane| Some((gpu()?, lane))).chain([(cpu(), Lane::Cpu)]) {
        let lanes = hardware.gpu.is_some().then(|| vec![lane]);
        let mut evaluator =
            load(hardware, &weights, &Options { hot_ratio: Some(0.0), exact: true, lanes, ..Options::default() });
        for token in tokens[..4].chunks(1) {
            evaluator.feed(token).unwrap();
        }
        read.push(evaluator.take_traffic().cold_bytes_per_token / all_bytes);
    }
    // Every gate row, and the down rows of about half.
    assert!(read.iter().all(|share| (0.7..0.8).contains(share) && (share - read[0]).abs() < 0.01), "{read:?}");
}

/// A float model's `down` is only turned, so nothing is lost.
#[cfg(feature = "cli")]
#[test]
fn every_family_still_matches_transformers_after_prepare() {
    use crate::plan::DeviceChoice;
    use crate::tools::prepare::{Request, prepare};

    let (folder, text) = (tempfile::tempdir().unwrap(), fs::read_to_string("src/tools/bench.txt").unwrap());
    let files = CONVERTED.into_iter().chain(POWERINFER).map(Case::gguf);
    let mut gpu = gpu();
    let later = ["granite", "gemma3", "gemma4", "mistral3", "phi3", "muse-glimmer", "qwen35"];
    let later = later.into_iter().flat_map(|name| [Case::folder(name), Case::gguf(name)]);
    for (index, mut case) in FOLDERS.into_iter().map(Case::folder).chain(files).chain(later).enumerate() {
        let (output, path) = (folder.path().join(format!("{index}.gguf")), case.path.clone());
        let request = Request {
            name: String::new(),
            model: &if path.is_dir() { Location::Folder(path) } else { Location::Gguf(path) },
            output: &output,
            page: None,
            quantisation: Quantisation::None,
            text: Some(&text),
            tokens: Some(256),
            refit: false,
            down_format: None,
            options: Options { device: DeviceChoice::Cpu, threads: Some(1), ..Options::default() },
        };
        prepare(&request, &|_| ()).unwrap_or_else(|error| panic!("{:?}: {error}", case.path));
        // The reference has the mask of a model's own predictors, but of no new ones.
        let exact = case.weights.layers[0].dense().predictor.is_none();
        case.weights = Weights::open(&Location::Gguf(output), Quantisation::None).unwrap();
        assert!(case.weights.is_by_neuron());
        case.check(cpu(), &Options { exact, ..Options::default() });
        if ["falcon-7b", "opt", "qwen35", "gemma4"].iter().any(|name| case.path.ends_with(name)) {
            gpu = gpu.map(|gpu| case.check(gpu, &Options { exact, ..partly_cold(&Lane::ALL) }));
        }
    }
}

#[test]
fn a_layer_at_a_time_a_parallel_predictor_is_shown_the_layers_input() {
    let Case { weights, tokens, .. } = Case::folder("falcon-relu");
    let embedded: Vec<_> = tokens.iter().flat_map(|&token| weights.embedding.row(token as usize)).collect();
    for hardware in [cpu()].into_iter().chain(gpu()) {
        let (texts, mut trace) = (std::slice::from_ref(&tokens), Trace::default());
        crate::engine::ByLayer::on(hardware, &weights, &Options::default(), texts)
            .unwrap()
            .run_next(&mut trace)
            .unwrap();
        assert_eq!(trace.predictor_inputs, embedded);
    }
}

#[test]
fn learned_positions_limit_the_context() {
    let options = Options { context: Some(129), ..Options::default() };
    for Case { weights, .. } in [Case::folder("opt"), Case::gguf("powerinfer-opt")] {
        let refusal = crate::plan::plan(&weights, &cpu().machine, &options).unwrap_err().to_string();
        assert!(refusal.contains("learned only 128 positions"), "{refusal}");
    }
}
