//! Small models that between them need every kernel but Qwen4's. No choice of a neuron or an expert turns on rounding in them.

use std::sync::Arc;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::sketch::{CONTAINER, Sketch, Sketches, pack_figures, record_words, sign_words};
use super::{
    Activation, AttentionSpec, Config, DeltaNetSpec, DeltaNetVectors, DenseSpec, DenseWeights, Down, Expert, Ffn,
    GateBias, LayerSpec, LayerVectors, LayerWeights, Matrix, Mixer, MoeSpec, MoeWeights, Norm, NormSpec, Predictor,
    RopeSpec, Weights,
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
    fn moe(&mut self) -> Result<MoeWeights> {
        let (experts, neurons) = (EXPERTS, EXPERT_NEURONS);
        let expert = |_| {
            let (gate, up) = (self.matrix(neurons, WIDTH)?, self.matrix(neurons, WIDTH)?);
            Ok(Expert { gate, up, down: self.matrix(WIDTH, neurons)? })
        };
        Ok(MoeWeights {
            experts: (0..experts).map(expert).collect::<Result<_>>()?,
            router: matrix(experts, WIDTH, |row, column| f32::from(row == column))?,
            shared_gate: Some(matrix(1, WIDTH, |_, _| self.random.random_range(-0.09..0.09))?),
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

    fn delta_net_vectors(&mut self, spec: DeltaNetSpec) -> DeltaNetVectors {
        DeltaNetVectors {
            convolution: self.vector(spec.taps * spec.qkv_width(), 0.3),
            decay: self.vector(2 * spec.value_heads, -0.2),
            norm: self.vector(spec.head_size, 1.0),
        }
    }

    fn layer(&mut self, kind: MadeUp, mixer: Mixer) -> Result<LayerWeights> {
        let (delta_net, gate_heights) = match mixer {
            Mixer::Attention(spec) => (None, Vec::from_iter(spec.has_gate.then_some(WIDTH))),
            Mixer::DeltaNet(spec) => (Some(spec), vec![spec.value_width(), spec.value_heads, spec.value_heads]),
        };
        let [query, key, value] = delta_net
            .map_or([WIDTH, HEAD_SIZE, HEAD_SIZE], |spec| [spec.key_width(), spec.key_width(), spec.value_width()]);
        let has_head_norms = matches!(kind, MadeUp::Moe | MadeUp::Hybrid) && delta_net.is_none();
        let is_dense = kind == MadeUp::Dense;
        let vectors = LayerVectors {
            attention_norm: self.norm(kind),
            qkv_bias: is_dense.then(|| self.vector(WIDTH + 2 * HEAD_SIZE, 0.0)),
            head_norms: has_head_norms.then(|| self.vector(2 * HEAD_SIZE, 1.0)),
            delta_net: delta_net.map(|spec| self.delta_net_vectors(spec)),
            attention_output_bias: is_dense.then(|| self.vector(WIDTH, 0.0)),
            ffn_norm: self.norm(kind),
            down_bias: is_dense.then(|| self.vector(WIDTH, 0.0)),
        };
        Ok(LayerWeights {
            vectors,
            connections: None,
            indexer: None,
            ngrams: None,
            query: self.matrix(query, WIDTH)?,
            key: self.matrix(key, WIDTH)?,
            value: self.matrix(value, WIDTH)?,
            mixer_gates: gate_heights.into_iter().map(|rows| self.matrix(rows, WIDTH)).collect::<Result<_>>()?,
            attention_output: self.matrix(WIDTH, mixer.output_width())?,
            dense: Some(DenseWeights {
                gate: self.matrix(NEURONS, WIDTH)?,
                gate_bias: is_dense.then(|| GateBias::read(self.matrix(1, NEURONS)?)).transpose()?,
                up: (!is_dense).then(|| self.matrix(NEURONS, WIDTH)).transpose()?,
                down: match kind {
                    MadeUp::Dense | MadeUp::Moe | MadeUp::Quantised | MadeUp::Hybrid => {
                        Down::ByOutput(self.matrix(WIDTH, NEURONS)?)
                    }
                    MadeUp::Classified | MadeUp::Sketched => Down::ByNeuron(self.matrix(NEURONS, WIDTH)?),
                },
                predictor: (kind == MadeUp::Classified).then(|| self.predictor()).transpose()?,
                firing_counts: None,
            }),
            moe: kind.has_experts().then(|| self.moe()).transpose()?,
        })
    }
}

impl MadeUp {
    pub(crate) const ALL: [Self; 6] =
        [Self::Dense, Self::Classified, Self::Sketched, Self::Moe, Self::Quantised, Self::Hybrid];

    fn has_experts(self) -> bool {
        matches!(self, Self::Moe | Self::Quantised)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Dense => "dense",
            Self::Classified => "classified",
            Self::Sketched => "sketched",
            Self::Moe => "mixture",
            Self::Quantised => "quantised",
            Self::Hybrid => "hybrid",
        }
    }

    pub(crate) fn weights(self) -> Result<Weights> {
        let format = if self == Self::Quantised { Format::Q4_0 } else { Format::F32 };
        let mut maker = Maker { random: Pcg64::seed_from_u64(1), format };
        let (norm, activation) = match self {
            Self::Dense => (Norm::Layer, Activation::Gelu),
            Self::Classified => (Norm::Rms, Activation::Relu),
            Self::Sketched | Self::Moe | Self::Quantised | Self::Hybrid => (Norm::Rms, Activation::Silu),
        };
        let dense = DenseSpec { ffn_size: NEURONS, activation };
        let expert = DenseSpec { ffn_size: EXPERT_NEURONS, activation };
        let moe = MoeSpec { experts: EXPERTS, top_k: 2, renormalises: false, expert, shared: Some(dense) };
        let layer = LayerSpec {
            mixer: Mixer::Attention(AttentionSpec {
                heads: WIDTH / HEAD_SIZE,
                kv_heads: 1,
                head_size: HEAD_SIZE,
                window: None,
                has_rope: true,
                has_gate: self == Self::Hybrid,
                indexer: None,
            }),
            ffn: if self.has_experts() { Ffn::Moe(moe) } else { Ffn::Dense(dense) },
            norm: NormSpec { kind: norm, epsilon: 1e-5 },
            parallel: false,
        };
        let mut layers = [layer; LAYERS];
        if self == Self::Hybrid {
            layers[0].mixer = Mixer::DeltaNet(DELTA_NET);
        }
        let config = Config {
            hidden_size: WIDTH,
            vocab_size: VOCABULARY,
            max_context: 64,
            rope: RopeSpec {
                frequencies: (0..HEAD_SIZE / 2).map(|pair| 0.6f32.powi(pair as i32)).collect(),
                scale: 1.0,
                rotated: HEAD_SIZE,
            },
            layers: layers.into(),
            output_norm: layer.norm,
            streams: None,
            ngrams: None,
        };
        let sketches = (self == Self::Sketched).then(|| (0..LAYERS).map(|_| maker.sketch()).collect()).transpose()?;
        // The logits ignore the ranks, which would drown all else.
        let ranked = if self.has_experts() { EXPERTS } else { 0 };
        let output =
            matrix(VOCABULARY, WIDTH, |_, column| f32::from(column >= ranked) * maker.random.random_range(-1.0..1.0))?;
        Ok(Weights {
            config,
            contents: super::contents::Contents::default(),
            embedding: maker.embedding(ranked)?,
            positions: None,
            ngram_table: None,
            layers: layers.iter().map(|layer| maker.layer(self, layer.mixer)).collect::<Result<_>>()?,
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
