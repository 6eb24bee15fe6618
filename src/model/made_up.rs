//! Small models that between them need every kernel but Qwen4's. No choice of a neuron or an expert turns on rounding in them.

use std::sync::Arc;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::sketch::{CONTAINER, Sketch, Sketches, pack_figures, record_words, sign_words};
use super::{
    Activation, AttentionSpec, BranchNorms, Config, DeltaNetSpec, DenseSpec, DenseWeights, Down, Expert, Ffn, GateBias,
    HeadNorm, KvSource, LatentSpec, LatentWeights, LayerEmbeddingWeights, LayerEmbeddings, LayerSpec, LayerVectors,
    LayerWeights, MambaSpec, Matrix, Mixer, MoeSpec, MoeWeights, Norm, NormSpec, PostNorms, Predictor,
    RecurrentVectors, RopeSpec, Scalars, SharedJoin, Weights,
};
use crate::Result;
use crate::format::block::{self, Format};

const LAYERS: usize = 2;
const WIDTH: usize = 64;
const NEURONS: usize = 160;
const HEAD_SIZE: usize = 32;
pub(crate) const VOCABULARY: usize = 96;
const EXPERTS: usize = 8;
const EXPERT_NEURONS: usize = 96;
const DELTA_NET: DeltaNetSpec = DeltaNetSpec {
    key_heads: 2,
    value_heads: 4,
    head_size: 16,
    taps: 4,
    cycles_key_heads: true,
    has_sigmoid_gate: false,
};
const MAMBA: MambaSpec = MambaSpec { heads: 4, head_size: 16, groups: 2, state_size: 24, taps: 4 };
/// Neither the latent nor the part of a query that does not turn is whole groups.
const LATENT: LatentSpec = LatentSpec {
    heads: 4,
    query_rank: Some(24),
    kv_rank: 40,
    nope_size: 16,
    rope_size: HEAD_SIZE,
    value_size: 24,
    score_scale: 0.7,
};
const LAYER_EMBEDDING: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MadeUp {
    /// As Falcon and OPT are: LayerNorm, biases, GELU and no `up`.
    Dense,
    Classified,
    Sketched,
    /// With a shared expert, and norms over heads.
    Moe,
    /// A mixture at Q4_0, whose products take 8-bit activations.
    Quantised,
    /// A layer with the delta rule, and one with gated attention.
    Hybrid,
    /// What Gemma 4 and gpt-oss add: norms after the blocks, embeddings by layer, a shared cache, sinks and biased experts.
    Sandwich,
    /// A layer with latent attention, and one with Mamba-2.
    Latent,
}

struct Maker {
    random: Pcg64,
    /// Of the ordinary matrices.
    format: Format,
}

fn matrix(rows: usize, columns: usize, mut value: impl FnMut(usize, usize) -> f32) -> Result<Matrix> {
    let values: Vec<_> = (0..rows * columns).map(|at| value(at / columns, at % columns)).collect();
    Matrix::in_memory(Format::F32, rows, columns, bytemuck::cast_slice(&values))
}

impl Maker {
    fn matrix(&mut self, rows: usize, columns: usize) -> Result<Matrix> {
        let values: Vec<_> = (0..rows * columns).map(|_| self.random.random_range(-0.09..0.09)).collect();
        let mut bytes = vec![0; self.format.file_bytes(values.len())];
        block::quantise(self.format, &values, &mut bytes);
        Matrix::in_memory(self.format, rows, columns, &bytes)
    }

    fn vector(&mut self, length: usize, middle: f32) -> Arc<[f32]> {
        (0..length).map(|_| middle + self.random.random_range(-0.1..0.1)).collect()
    }

    fn norm(&mut self, kind: MadeUp) -> Arc<[f32]> {
        [self.vector(WIDTH, 1.0), self.vector(if kind == MadeUp::Dense { WIDTH } else { 0 }, 0.0)].concat().into()
    }

    /// The two parts of a direction are added up, so a neuron's sign alone says whether it is picked.
    fn predictor(&mut self) -> Result<Predictor> {
        let (direction, signs) = (self.vector(WIDTH, 0.0), self.vector(NEURONS, 0.0));
        let reduce = matrix(2, WIDTH, |row, column| direction[column] * [1.0, -1.0][row])?;
        Ok(Predictor { reduce, expand: matrix(NEURONS, 2, |row, _| signs[row].signum())? })
    }

    /// The signs move a score by far less than lies between two neurons' biases.
    fn sketch(&mut self) -> Result<Sketch> {
        let mut words: Vec<u32> = (0..NEURONS * record_words(WIDTH)).map(|_| self.random.random()).collect();
        for (neuron, record) in words.chunks_mut(record_words(WIDTH)).enumerate() {
            let figures = [[1e-5; 2], [1.0, 1.05f32.powi((neuron * 37 % NEURONS) as i32)], [0.0; 2]];
            record[sign_words(WIDTH)..][..figures.len()].copy_from_slice(&figures.map(pack_figures));
        }
        let records = Matrix::in_memory(CONTAINER, NEURONS, 2 * record_words(WIDTH), bytemuck::cast_slice(&words))?;
        Ok(Sketch { records, input: self.vector(2 * WIDTH, 0.0) })
    }

    /// The router reads the first columns of the stream, where `embedding` ranks the experts.
    fn moe(&mut self, spec: MoeSpec) -> Result<MoeWeights> {
        let (experts, neurons) = (EXPERTS, EXPERT_NEURONS);
        let expert = |_| {
            let (gate, up) = (self.matrix(neurons, WIDTH)?, self.matrix(neurons, WIDTH)?);
            Ok(Expert { gate, up: Some(up), down: self.matrix(WIDTH, neurons)? })
        };
        Ok(MoeWeights {
            experts: (0..experts).map(expert).collect::<Result<_>>()?,
            router: matrix(experts, WIDTH, |row, column| f32::from(row == column))?,
            shared_gate: (spec.shared_join == SharedJoin::Gated)
                .then(|| matrix(1, WIDTH, |_, _| self.random.random_range(-0.09..0.09)))
                .transpose()?,
        })
    }

    fn embedding(&mut self, ranked: usize) -> Result<Matrix> {
        let mut ranks: Vec<_> = (0..ranked).collect();
        matrix(VOCABULARY, WIDTH, |_, column| {
            if column == 0 {
                ranks.shuffle(&mut self.random);
            }
            ranks.get(column).map_or_else(|| self.random.random_range(-0.09..0.09), |&rank| rank as f32)
        })
    }

    fn delta_net_vectors(&mut self, spec: DeltaNetSpec) -> RecurrentVectors {
        RecurrentVectors {
            convolution: self.vector(spec.taps * spec.qkv_width(), 0.3),
            decay: self.vector(2 * spec.value_heads, -0.2),
            norm: self.vector(spec.head_size, 1.0),
        }
    }

    fn mamba_vectors(&mut self) -> RecurrentVectors {
        RecurrentVectors {
            convolution: self.vector((MAMBA.taps + 1) * MAMBA.channels(), 0.3),
            decay: self.vector(4 * MAMBA.heads, -0.2),
            norm: self.vector(MAMBA.inner_width(), 1.0),
        }
    }

    fn latent(&mut self) -> Result<LatentWeights> {
        let (query_rank, LatentSpec { heads, kv_rank, nope_size, value_size, .. }) = (LATENT.latent_start(), LATENT);
        Ok(LatentWeights {
            query_up: Some((self.vector(query_rank, 1.0), self.matrix(LATENT.query_width(), query_rank)?)),
            latent_norm: self.vector(kv_rank, 1.0),
            key_up: (0..heads).map(|_| self.matrix(kv_rank, nope_size)).collect::<Result<_>>()?,
            value_up: (0..heads).map(|_| self.matrix(value_size, kv_rank)).collect::<Result<_>>()?,
        })
    }

    /// The norms after the blocks have small weights, so that the experts keep the ranks that the embedding gave them.
    fn add_sandwich(&mut self, layer: &mut LayerWeights) -> Result<()> {
        let (attention, ffn) = (self.vector(WIDTH, 0.0), self.vector(WIDTH, 0.0));
        layer.vectors.post_norms = Some(PostNorms { attention, ffn, layer_scale: 0.9 });
        layer.vectors.sinks = Some(self.vector(WIDTH / HEAD_SIZE, 1.0));
        let (router, experts, outputs) =
            (vec![1.0; WIDTH].into(), self.vector(WIDTH, 1.0), self.vector(2 * WIDTH, 1.0));
        layer.vectors.moe.branch_norms = Some(BranchNorms { router, experts, outputs });
        layer.vectors.moe.expert_biases = Some(self.vector(EXPERTS * (2 * EXPERT_NEURONS + WIDTH), 0.0));
        layer.layer_embedding = Some(LayerEmbeddingWeights {
            gate: self.matrix(LAYER_EMBEDDING, WIDTH)?,
            output: self.matrix(WIDTH, LAYER_EMBEDDING)?,
            post_norm: self.vector(WIDTH, 0.0),
        });
        Ok(())
    }

    fn layer_embeddings(&mut self) -> Result<LayerEmbeddings> {
        Ok(LayerEmbeddings {
            table: self.matrix(VOCABULARY, LAYERS * LAYER_EMBEDDING)?,
            table_scale: 10.0,
            projection: self.matrix(LAYERS * LAYER_EMBEDDING, WIDTH)?,
            norm: self.vector(LAYER_EMBEDDING, 1.0),
            epsilon: 1e-5,
        })
    }

    fn dense(&mut self, kind: MadeUp) -> Result<DenseWeights> {
        let (is_dense, is_by_neuron) = (kind == MadeUp::Dense, matches!(kind, MadeUp::Classified | MadeUp::Sketched));
        Ok(DenseWeights {
            gate: self.matrix(NEURONS, WIDTH)?,
            gate_bias: is_dense.then(|| GateBias::read(self.matrix(1, NEURONS)?)).transpose()?,
            up: (!is_dense).then(|| self.matrix(NEURONS, WIDTH)).transpose()?,
            down: if is_by_neuron {
                Down::ByNeuron(self.matrix(NEURONS, WIDTH)?)
            } else {
                Down::ByOutput(self.matrix(WIDTH, NEURONS)?)
            },
            predictor: (kind == MadeUp::Classified).then(|| self.predictor()).transpose()?,
            firing_counts: None,
        })
    }

    fn layer(&mut self, kind: MadeUp, LayerSpec { mixer, ffn, .. }: LayerSpec) -> Result<LayerWeights> {
        let is_dense = kind == MadeUp::Dense;
        let has_head_norms = matches!(kind, MadeUp::Moe | MadeUp::Hybrid | MadeUp::Sandwich) && !mixer.is_recurrent();
        let attention_norm = self.norm(kind);
        let mut layer = LayerWeights::new(LayerVectors {
            qkv_bias: is_dense.then(|| self.vector(WIDTH + 2 * HEAD_SIZE, 0.0)),
            head_norms: has_head_norms.then(|| self.vector(2 * HEAD_SIZE, 1.0)),
            recurrent: match mixer {
                Mixer::DeltaNet(spec) => Some(self.delta_net_vectors(spec)),
                Mixer::Mamba(_) => Some(self.mamba_vectors()),
                _ => None,
            },
            attention_output_bias: is_dense.then(|| self.vector(WIDTH, 0.0)),
            ffn_norm: self.norm(kind),
            down_bias: is_dense.then(|| self.vector(WIDTH, 0.0)),
            ..LayerVectors::new(attention_norm.clone(), attention_norm)
        });
        layer.projections = vec![self.matrix(mixer.projected_width(), WIDTH)?];
        layer.attention_output = Some(self.matrix(WIDTH, mixer.output_width())?);
        layer.latent = matches!(mixer, Mixer::Latent(_)).then(|| self.latent()).transpose()?;
        layer.dense = Some(self.dense(kind)?);
        layer.moe = ffn.moe().map(|spec| self.moe(spec)).transpose()?;
        if kind == MadeUp::Sandwich {
            self.add_sandwich(&mut layer)?;
        }
        Ok(layer)
    }
}

impl MadeUp {
    pub(crate) const ALL: [Self; 8] = [
        Self::Dense,
        Self::Classified,
        Self::Sketched,
        Self::Moe,
        Self::Quantised,
        Self::Hybrid,
        Self::Sandwich,
        Self::Latent,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Dense => "dense",
            Self::Classified => "classified",
            Self::Sketched => "sketched",
            Self::Moe => "mixture",
            Self::Quantised => "quantised",
            Self::Hybrid => "hybrid",
            Self::Sandwich => "sandwich",
            Self::Latent => "latent",
        }
    }

    fn layers(self) -> [LayerSpec; LAYERS] {
        let (norm, activation) = match self {
            Self::Dense => (Norm::Layer, Activation::Gelu),
            Self::Classified => (Norm::Rms, Activation::Relu),
            Self::Sandwich => (Norm::Rms, Activation::ClampedSilu { alpha: 1.702, limit: 0.5 }),
            Self::Latent => (Norm::Rms, Activation::ReluSquared),
            Self::Sketched | Self::Moe | Self::Quantised | Self::Hybrid => (Norm::Rms, Activation::Silu),
        };
        let moe = MoeSpec::new(EXPERTS, 2, false, DenseSpec { ffn_size: EXPERT_NEURONS, activation });
        let ffn = match self {
            Self::Moe | Self::Quantised => Ffn::Moe(moe.with_shared(NEURONS, SharedJoin::Gated)),
            Self::Sandwich => Ffn::Moe(moe.with_shared(NEURONS, SharedJoin::Normed)),
            _ => Ffn::Dense(DenseSpec { ffn_size: NEURONS, activation }),
        };
        let usual = AttentionSpec::new(WIDTH / HEAD_SIZE, 1, HEAD_SIZE);
        let mixers = match self {
            Self::Hybrid => [Mixer::DeltaNet(DELTA_NET), Mixer::Attention(AttentionSpec { has_gate: true, ..usual })],
            Self::Latent => [Mixer::Latent(LATENT), Mixer::Mamba(MAMBA)],
            Self::Sandwich => [KvSource::Own, KvSource::Layer(0)].map(|kv_source| {
                Mixer::Attention(AttentionSpec { head_norm: HeadNorm::WithValues, kv_source, ..usual })
            }),
            _ => [Mixer::Attention(usual); LAYERS],
        };
        mixers.map(|mixer| LayerSpec::new(mixer, ffn, NormSpec { kind: norm, epsilon: 1e-5 }))
    }

    pub(crate) fn weights(self) -> Result<Weights> {
        let format = if self == Self::Quantised { Format::Q4_0 } else { Format::F32 };
        let mut maker = Maker { random: Pcg64::seed_from_u64(1), format };
        let (layers, is_sandwich) = (self.layers(), self == Self::Sandwich);
        let config = Config {
            hidden_size: WIDTH,
            vocab_size: VOCABULARY,
            max_context: 64,
            rope: RopeSpec::new((0..HEAD_SIZE / 2).map(|pair| 0.6f32.powi(pair as i32)).collect()),
            window_rope: None,
            scalars: Scalars { logit_cap: is_sandwich.then_some(3.0), ..Scalars::NONE },
            layers: layers.into(),
            output_norm: layers[0].norm,
            streams: None,
            ngrams: None,
            layer_embedding_size: if is_sandwich { LAYER_EMBEDDING } else { 0 },
        };
        let sketches = (self == Self::Sketched).then(|| (0..LAYERS).map(|_| maker.sketch()).collect()).transpose()?;
        // The logits ignore the ranks, which would drown all else.
        let ranked = if layers[0].ffn.moe().is_some() { EXPERTS } else { 0 };
        let output =
            matrix(VOCABULARY, WIDTH, |_, column| f32::from(column >= ranked) * maker.random.random_range(-1.0..1.0))?;
        Ok(Weights {
            config,
            contents: super::contents::Contents::default(),
            embedding: maker.embedding(ranked)?,
            positions: None,
            ngram_table: None,
            layers: layers.iter().map(|&layer| maker.layer(self, layer)).collect::<Result<_>>()?,
            layer_embeddings: is_sandwich.then(|| maker.layer_embeddings()).transpose()?,
            output_norm: maker.norm(self),
            output_connection: None,
            output,
            predictor_threshold: 0.0,
            symbols: Arc::default(),
            counted_tokens: None,
            mtp: None,
            mtp_input: None,
            sketches: sketches.map(|layers| Sketches { layers, layer_kl: vec![1.0; LAYERS], kl: Default::default() }),
        })
    }
}
