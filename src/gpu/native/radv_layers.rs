//! The calls of layers that `gpu::check` runs only within whole models, at published sizes. They are never linked, so
//! one buffer stands for all.

use crate::Result;
use crate::format::block::Format;
use crate::gpu::check::Bench;
use crate::gpu::kernels::*;
use crate::gpu::{Binding, Call, Exchange};
use crate::model::{
    Activation, AttentionSpec, CacheType, DenseSpec, HeadNorm, LatentSpec, MoeSpec, Norm, NormSpec, RotationLayout,
};
use crate::plan::{ExpertRows, RowLayout};

const HIDDEN_SIZE: usize = 4096;
const FFN_SIZE: usize = 14336;

/// The calls of layers at published sizes, for a batch of so many `tokens`.
pub(super) fn calls(bench: &Bench, tokens: usize) -> Result<Vec<Call>> {
    let layers =
        Layers { kernels: bench.kernels(0, tokens)?, buffer: bench.zeros(1 << 10)?, input: bench.input(1, 1)? };
    let mut calls = [layers.norms(), layers.attention(), layers.latent_attention(), layers.sketches()].concat();
    for format in [Format::Q4_0, Format::Q2_K, Format::Q4_K, Format::Q6_K, Format::MXFP4] {
        calls.extend([layers.projections(format), layers.experts(format)].concat());
    }
    let exchange = Exchange::new(bench.gpu, 1, HIDDEN_SIZE, FFN_SIZE / 32)?;
    calls.push(layers.kernels.post_input(&layers.input, &exchange));
    calls.push(layers.kernels.post_mask(&layers.mask(), &exchange));
    let kernels = &layers.kernels;
    let listing = kernels.compact(Some(&layers.mask()), &[(FFN_SIZE, 0)], &layers.any(), 1 + FFN_SIZE);
    calls.push(kernels.posting_mask(listing, &exchange));
    if !kernels.tokens.is_many() {
        let input = kernels.make_input(&layers.floats(HIDDEN_SIZE), &Transform::None, &layers.input);
        calls.push(kernels.posting_input(input, &exchange));
    }
    Ok(calls)
}

struct Layers<'a> {
    kernels: Kernels<'a>,
    buffer: Binding,
    input: Input,
}

impl Layers<'_> {
    fn any(&self) -> Binding {
        self.buffer.clone()
    }

    fn floats(&self, columns: usize) -> FloatRows {
        FloatRows { rows: self.any(), columns, pitch: columns }
    }

    fn matrix(&self, format: Format, rows: usize, columns: usize) -> GpuRows {
        let layout = RowLayout { format, rows, columns, start: 0, stride: format.packed_bytes(columns) };
        GpuRows { place: self.any(), layout }
    }

    fn mask(&self) -> Mask {
        Mask { bits: self.any(), pitch: FFN_SIZE, first_neuron: 0 }
    }

    fn prefetch(&self) -> Prefetch {
        let (buffer, host_copy) = (self.any(), self.any());
        Prefetch { buffer, host_copy, expert_bytes: 1 << 20, bus_share: 0.01, chunks: 0 }
    }

    fn attention_of(&self, spec: AttentionSpec, cache_type: CacheType) -> Attention {
        let layout = RotationLayout { pitch: spec.head_size / 2, first_pair: 0, has_query_factor: false };
        Attention {
            spec,
            context: 1 << 15,
            cache_type,
            rotations: Some(Rotations { rows: self.any(), layout }),
            sinks: None,
            queries: self.any(),
            cache: self.any(),
            pool: 0,
            page_tables: self.any(),
            gates: None,
            attended: self.any(),
            split_weights: self.any(),
        }
    }

    fn norms(&self) -> Vec<Call> {
        let (kernels, residual, epsilon) = (&self.kernels, self.floats(HIDDEN_SIZE), 1e-6);
        let branches = Some([self.any(), self.any()]);
        let post_norm = PostNorm { block_output: self.any(), weights: self.any(), epsilon, branches, scale: 1.0 };
        let embedding = LayerEmbedding {
            layer: 0,
            projections: self.floats(256),
            table_rows: self.any(),
            norm: self.any(),
            epsilon,
        };
        let norm = |kind| Transform::Norm { norm: NormSpec { kind, epsilon }, weights: self.any() };
        vec![
            kernels.make_input(&residual, &norm(Norm::Rms), &self.input),
            kernels.make_input(&residual, &norm(Norm::Layer), &self.input),
            kernels.add_bias(&residual, &self.buffer),
            kernels.add_normalised(&residual, &post_norm),
            kernels.layer_embedding(&self.floats(256), &embedding),
        ]
    }

    fn attention(&self) -> Vec<Call> {
        let (kernels, mut calls) = (&self.kernels, Vec::new());
        for (heads, kv_heads, head_size) in [(64, 8, 64), (32, 8, 128), (16, 8, 256), (16, 2, 512)] {
            for (cache_type, window) in [(CacheType::F16, None), (CacheType::Q8_0, Some(1024))] {
                let spec = AttentionSpec::new(heads, kv_heads, head_size);
                let attention =
                    self.attention_of(AttentionSpec { window, head_norm: HeadNorm::WithValues, ..spec }, cache_type);
                calls.push(kernels.head_norms(&self.floats(spec.qkv_width()), &self.buffer, 1e-6, &attention));
                calls.extend(kernels.append(&attention));
                calls.extend(kernels.attend(&attention, &self.input));
                calls.push(kernels.keep_path(&attention));
            }
        }
        calls
    }

    fn latent_attention(&self) -> Vec<Call> {
        let (heads, kv_rank, nope_size) = (32, 512, 128);
        let spec = LatentSpec {
            heads,
            query_rank: None,
            kv_rank,
            nope_size,
            rope_size: 64,
            value_size: 128,
            score_scale: 1.0,
        };
        let (kernels, attention) = (&self.kernels, self.attention_of(spec.attention(), CacheType::F16));
        let routes = HeadRoutes { heads, routes: self.any(), batches: self.any(), token_ids: self.any() };
        let projected = self.floats(spec.projected_width());
        let rows = LatentRows { spec, queries: projected.clone(), projected, norm: self.any(), head_rows: self.any() };
        let absorbed = self.matrix(Format::Q8_0, heads * kv_rank, nope_size);
        let mut calls = vec![kernels.route_heads(&routes)];
        calls.extend(kernels.latent_rows(&rows, &attention, &routes, &self.input));
        calls.push(kernels.multiply_heads(&absorbed, &routes, &self.input, &self.floats(kv_rank)));
        calls.extend(kernels.attend_by_head(&attention, &routes, &self.input));
        calls
    }

    fn sketches(&self) -> Vec<Call> {
        let (kernels, spec) = (&self.kernels, DenseSpec { ffn_size: FFN_SIZE, activation: Activation::Silu });
        let work = Sketching { hidden_size: HIDDEN_SIZE, spec, rotated: self.any(), scores: self.any() };
        vec![
            kernels.sketch_input(&self.input, &self.buffer, &work),
            kernels.sketch_scores(&self.matrix(Format::F16, FFN_SIZE, HIDDEN_SIZE / 4), 0, &work),
            kernels.pick(Some(&self.buffer), &self.buffer, 0, &self.mask()),
            kernels.energy(&self.floats(FFN_SIZE), &self.mask(), &self.buffer, 0),
        ]
    }

    /// A product with each epilogue.
    fn projections(&self, format: Format) -> Vec<Call> {
        let attention = self.attention_of(AttentionSpec::new(32, 8, 128), CacheType::F16);
        let (hidden, mask, bias) =
            (self.floats(FFN_SIZE), self.mask(), Bias { values: Some(self.any()), first_row: 0 });
        let product = |columns, epilogue| {
            self.kernels.matmul(&self.matrix(format, HIDDEN_SIZE, columns), &self.input, epilogue, 0)
        };
        vec![
            bias.add_to(product(HIDDEN_SIZE, Epilogue::Rope(&attention))),
            self.prefetch().add_to(product(HIDDEN_SIZE, Epilogue::Rope(&attention))),
            product(HIDDEN_SIZE, Epilogue::Glu(&hidden, Activation::Silu)),
            product(HIDDEN_SIZE, Epilogue::Activate(&hidden, Activation::Gelu, Some(&mask))),
            product(HIDDEN_SIZE, Epilogue::Gated(&hidden, Activation::Relu, Some(&mask))),
            product(HIDDEN_SIZE, Epilogue::Threshold(&mask)),
            product(HIDDEN_SIZE, Epilogue::Capped(&hidden, 30.0)),
            product(FFN_SIZE, Epilogue::Add(&hidden)),
        ]
    }

    /// The experts' products, with and without a cache that they fill themselves.
    fn experts(&self, format: Format) -> Vec<Call> {
        let (hidden_size, ffn_size) = (2048, 768);
        let [gate, down] = [(ffn_size, hidden_size), (hidden_size, ffn_size)]
            .map(|(rows, columns)| self.matrix(format, rows, columns).layout);
        let work = ExpertWork {
            spec: MoeSpec::new(128, 8, true, DenseSpec { ffn_size, activation: Activation::Silu }),
            rows: ExpertRows { gate, up: Some(gate), down },
            layer: 0,
            first_cache_entry: 0,
            shard_experts: 128,
            routes: self.any(),
            cache_entries: self.any(),
            expert_batches: self.any(),
            token_ids: self.any(),
            misses: self.any(),
            hidden: self.floats(ffn_size),
            outputs: self.floats(hidden_size),
            shared_output: Some(self.any()),
            adjustments: None,
            biases: Some(self.any()),
        };
        let mut calls = vec![self.kernels.combine(&self.floats(hidden_size), Some(&self.buffer), &work)];
        for (host_copy, prefetched) in [(None, None), (Some(self.any()), Some(self.prefetch()))] {
            let experts = Experts { place: self.any(), range: 0..128, tokens: 0..1, host_copy, prefetched };
            calls.extend(self.kernels.experts(&experts, &self.input, &self.input, &work));
        }
        calls
    }
}
