//! Times a made-up model that lies in VRAM, so that a user can report a card's speed with no download.

use std::time::Instant;

use rand::SeedableRng;
use rand_pcg::Pcg64;
use serde::Serialize;

use crate::Result;
use crate::engine::evaluator::Evaluator;
use crate::engine::step::Engine;
use crate::format::block::{Format, random_row};
use crate::model::made_up::{MadeUp, VOCABULARY};
use crate::model::{Down, Ffn, Matrix, Mixer, Weights};
use crate::plan::Options;
use crate::runner::Hardware;

const HEAD_SIZE: usize = 128;
/// The rows that are made. A matrix repeats them.
const DISTINCT_ROWS: usize = 31;
/// The quickest of so many runs counts, since the first also wakes the GPU.
const RUNS: usize = 3;

#[derive(Clone, Copy)]
struct Shape {
    layers: usize,
    hidden_size: usize,
    prompt_tokens: usize,
    decoded_tokens: usize,
}

/// The layers are those of an 8B Llama, and take 0.7 GiB in all.
const ON_HARDWARE: Shape = Shape { layers: 6, hidden_size: 4096, prompt_tokens: 512, decoded_tokens: 64 };
const IN_SOFTWARE: Shape = Shape { layers: 1, hidden_size: 512, prompt_tokens: 16, decoded_tokens: 2 };

#[derive(Clone, Copy, Serialize)]
pub(crate) struct Speeds {
    pub prompt_tokens_per_second: f64,
    pub prompt_operations_per_second: f64,
    pub decode_tokens_per_second: f64,
    pub decode_bytes_per_second: f64,
    /// The share of VRAM's measured bandwidth at which decoding reads its weights.
    pub bandwidth_share: Option<f64>,
}

pub(super) fn speeds(hardware: Hardware) -> Result<(Speeds, Hardware)> {
    let shape = if hardware.gpu.as_ref().is_some_and(|gpu| gpu.is_software()) { IN_SOFTWARE } else { ON_HARDWARE };
    let (weights, rates) = (weights(shape)?, hardware.machine.rates);
    let matrices = || weights.layers.iter().flat_map(|layer| layer.shared_matrices());
    let bytes: usize = matrices().map(Matrix::packed_bytes).sum();
    let operations: usize = matrices().map(|matrix| 2 * matrix.rows * matrix.columns).sum();

    let options = Options { hot_ratio: Some(1.0), ..Options::default() };
    let mut evaluator = Evaluator::new(Engine::load_on(hardware, weights, &options, &|_, _| Ok(()))?);
    let (mut prompt, mut decode) = (0.0, 0.0);
    for run in 0..RUNS {
        // Each run has another text, so none of it is cached.
        let tokens: Vec<_> = (run..run + shape.prompt_tokens).map(|index| (index % VOCABULARY) as u32).collect();
        evaluator.rewind(0);
        let start = Instant::now();
        evaluator.feed(&tokens)?;
        prompt = f64::max(prompt, tokens.len() as f64 / start.elapsed().as_secs_f64());

        // Attention reads little beside the weights after so short a text.
        evaluator.rewind(1);
        let start = Instant::now();
        for token in tokens.chunks(1).take(shape.decoded_tokens) {
            evaluator.feed(token)?;
        }
        decode = f64::max(decode, shape.decoded_tokens as f64 / start.elapsed().as_secs_f64());
    }
    let speeds = Speeds {
        prompt_tokens_per_second: prompt,
        prompt_operations_per_second: prompt * operations as f64,
        decode_tokens_per_second: decode,
        decode_bytes_per_second: decode * bytes as f64,
        bandwidth_share: rates.map(|rates| decode * bytes as f64 / rates.vram),
    };
    Ok((speeds, evaluator.into_hardware()))
}

/// Grows a small made-up model to this `shape`, at Q4_0. Its layers share their matrices in RAM, but not in VRAM.
fn weights(shape: Shape) -> Result<Weights> {
    let mut random = Pcg64::seed_from_u64(1);
    let mut matrix = |rows: usize, columns: usize| {
        let few: Vec<_> = (0..DISTINCT_ROWS).map(|_| random_row(Format::Q4_0, columns, &mut random)).collect();
        let all: Vec<_> = few.iter().cycle().take(rows).map(Vec::as_slice).collect();
        Matrix::in_memory(Format::Q4_0, rows, columns, &all.concat())
    };
    let (width, kv_width, ffn_size) = (shape.hidden_size, shape.hidden_size / 4, shape.hidden_size * 7 / 2);
    let mut weights = MadeUp::Sketched.weights()?;
    let (mut spec, mut layer) = (weights.config.layers[0], weights.layers[0].clone());
    if let (Mixer::Attention(attention), Ffn::Dense(dense)) = (&mut spec.mixer, &mut spec.ffn) {
        (attention.heads, attention.kv_heads) = (width / HEAD_SIZE, kv_width / HEAD_SIZE);
        (attention.head_size, dense.ffn_size) = (HEAD_SIZE, ffn_size);
        attention.score_scale = (HEAD_SIZE as f32).sqrt().recip();
    }
    weights.output_norm = vec![1.0; width].into();
    layer.vectors.attention_norm = weights.output_norm.clone();
    layer.vectors.ffn_norm = weights.output_norm.clone();
    layer.projections = vec![matrix(width, width)?, matrix(kv_width, width)?, matrix(kv_width, width)?];
    layer.attention_output = Some(matrix(width, width)?);
    if let Some(dense) = &mut layer.dense {
        (dense.gate, dense.up) = (matrix(ffn_size, width)?, Some(matrix(ffn_size, width)?));
        dense.down = Down::ByOutput(matrix(width, ffn_size)?);
    }

    let config = &mut weights.config;
    (config.hidden_size, config.max_context, config.layers) = (width, 1024, vec![spec; shape.layers]);
    (config.rope.frequencies, config.rope.rotated) = (vec![0.01; HEAD_SIZE / 2], HEAD_SIZE);
    (weights.embedding, weights.output) = (matrix(VOCABULARY, width)?, matrix(VOCABULARY, width)?);
    (weights.layers, weights.sketches) = (vec![layer; shape.layers], None);
    Ok(weights)
}
