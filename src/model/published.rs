//! The published sizes of Qwen's hybrids, for tests. They can be planned, and have no weights to load.

use super::{Weights, from_gguf};
use crate::format::block::Format;
use crate::format::file::ModelFile;
use crate::format::gguf::testing::Writer;
use crate::format::tensor::{Tensor, Tensors};

pub(crate) struct Published {
    pub name: &'static str,
    architecture: &'static str,
    layers: usize,
    width: usize,
    /// The numbers of attention's query heads, of its key and value heads, and of the delta rule's value heads.
    heads: [usize; 3],
    /// The number of neurons in the dense block, or in each expert.
    ffn_size: usize,
    /// How many experts a layer has, and how many a token uses.
    experts: Option<(usize, usize)>,
    vocabulary: usize,
    /// In Qwen4, the number of rows that each head of the n-gram table has.
    ngram_rows: Option<usize>,
}

pub(crate) const HYBRIDS: [Published; 5] = [
    Published {
        name: "27B",
        architecture: "qwen35",
        layers: 64,
        width: 5120,
        heads: [24, 4, 48],
        ffn_size: 17408,
        experts: None,
        vocabulary: 248_320,
        ngram_rows: None,
    },
    Published {
        name: "35B-A3B",
        architecture: "qwen35moe",
        layers: 40,
        width: 2048,
        heads: [16, 2, 32],
        ffn_size: 512,
        experts: Some((256, 8)),
        vocabulary: 248_320,
        ngram_rows: None,
    },
    Published {
        name: "Next 80B",
        architecture: "qwen3next",
        layers: 48,
        width: 2048,
        heads: [16, 2, 32],
        ffn_size: 512,
        experts: Some((512, 10)),
        vocabulary: 151_936,
        ngram_rows: None,
    },
    Published {
        name: "Qwen4-35B",
        architecture: "qwen4exp",
        layers: 40,
        width: 2048,
        heads: [16, 2, 32],
        ffn_size: 512,
        experts: Some((256, 8)),
        vocabulary: 248_320,
        ngram_rows: Some(10_000_000),
    },
    Published {
        name: "Flash-Next",
        architecture: "qwen4exp",
        layers: 48,
        width: 2560,
        heads: [24, 2, 48],
        ffn_size: 640,
        experts: Some((512, 10)),
        vocabulary: 248_320,
        ngram_rows: Some(20_000_000),
    },
];

const HEAD_SIZE: usize = 256;
const DELTA_HEAD_SIZE: usize = 128;
const KEY_HEADS: usize = 16;
/// Qwen4's streams, the rank of their connections, its indexer's heads and their size, and the heads of its n-grams.
const STREAMS: usize = 4;
const STREAM_RANK: usize = 320;
const INDEXER_HEADS: usize = 4;
const INDEXER_HEAD_SIZE: usize = 128;
const NGRAM_HEADS: usize = 16;

impl Published {
    /// As a Q4_K file's header would give it. Every tensor starts the same small file, which holds only the vectors.
    pub(crate) fn weights(&self) -> Weights {
        let file = ModelFile::in_memory(memmap2::MmapMut::map_anon(1 << 20).unwrap());
        let mut shapes = match self.ngram_rows {
            Some(rows) => self.qwen4_shapes(rows),
            None => self.norm_shapes(),
        };
        shapes.extend(
            ["token_embd.weight", "output.weight"].map(|name| (name.into(), vec![self.vocabulary, self.width])),
        );
        for layer in 0..self.layers {
            let own = self.mixer_shapes(layer).into_iter().chain(self.ffn_shapes());
            shapes.extend(own.map(|(name, shape)| (format!("blk.{layer}.{name}"), shape)));
        }
        let tensor = |(name, shape): (String, Vec<usize>)| {
            let is_float = shape.len() == 1 || name.contains("conv1d") || name.contains("gate_inp");
            let quantised = if shape[shape.len() - 1].is_multiple_of(256) { Format::Q4_K } else { Format::IQ4_NL };
            let format = Ok(if is_float { Format::F32 } else { quantised });
            (name, Tensor { shape, format, file: file.clone(), offset: 0, row_stride: None })
        };
        let tensors: Tensors = shapes.into_iter().map(tensor).collect();
        from_gguf::assemble(&self.keys().open().metadata, false, tensors).unwrap()
    }

    fn keys(&self) -> Writer {
        let [heads, kv_heads, value_heads] = self.heads;
        let mut sizes = vec![
            ("block_count", self.layers),
            ("context_length", 262_144),
            ("embedding_length", self.width),
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", HEAD_SIZE),
            ("rope.dimension_count", 64),
            ("ssm.conv_kernel", 4),
            ("ssm.state_size", DELTA_HEAD_SIZE),
            ("ssm.group_count", KEY_HEADS),
            ("ssm.time_step_rank", value_heads),
        ];
        match self.experts {
            None => sizes.push(("feed_forward_length", self.ffn_size)),
            Some((experts, used)) => sizes.extend([
                ("expert_count", experts),
                ("expert_used_count", used),
                ("expert_feed_forward_length", self.ffn_size),
                ("expert_shared_feed_forward_length", self.ffn_size),
            ]),
        }
        let key = |name| format!("{}.{name}", self.architecture);
        let writer = Writer::new().string("general.architecture", self.architecture);
        let writer = writer.float(&key("attention.layer_norm_rms_epsilon"), 1e-6);
        let writer = match self.ngram_rows {
            Some(rows) => {
                sizes.extend([
                    ("hyper_connection.count", STREAMS),
                    ("hyper_connection.low_rank", STREAM_RANK),
                    ("attention.indexer.head_count", INDEXER_HEADS),
                    ("attention.indexer.key_length", INDEXER_HEAD_SIZE),
                    ("attention.indexer.top_k", 2048),
                    ("attention.compress_ratios", 4),
                    ("ple.ngram_size", 3),
                    ("ple.heads_per_ngram", NGRAM_HEADS / 2),
                    ("ple.conv_kernel", 4),
                    ("ple.eos_token_id", 248_044),
                    ("embedding_length_per_layer_input", self.width / NGRAM_HEADS),
                ]);
                let offsets: Vec<_> = (0..NGRAM_HEADS).map(|head| (head * rows) as i64).collect();
                writer
                    .integers(&key("ple.layers"), &[1])
                    .integers(&key("ple.layer_multipliers"), &[3, 5, 7])
                    .integers(&key("ple.head_offsets"), &offsets)
                    .integers(&key("ple.head_vocab_sizes"), &[rows as i64; NGRAM_HEADS])
            }
            None => writer,
        };
        sizes.into_iter().fold(writer, |writer, (name, size)| writer.integer(&key(name), size as u64))
    }

    fn norm_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let of_layer = |layer| ["attn_norm", "post_attention_norm"].map(|norm| format!("blk.{layer}.{norm}"));
        let names = (0..self.layers).flat_map(of_layer).chain(["output_norm".into()]);
        names.map(|name| (name + ".weight", vec![self.width])).collect()
    }

    /// The hyper-connections, the indexers and the n-grams, whose heads have so many `rows`.
    fn qwen4_shapes(&self, rows: usize) -> Vec<(String, Vec<usize>)> {
        let (width, wide) = (self.width, STREAMS * self.width);
        let mut shapes = vec![
            ("per_layer_token_embd".into(), vec![NGRAM_HEADS * rows, width / NGRAM_HEADS]),
            ("blk.1.ple_key".into(), vec![wide, width]),
            ("blk.1.ple_value".into(), vec![width, width]),
            ("blk.1.ple_conv1d".into(), vec![wide, 4]),
            ("output_hc_norm".into(), vec![wide]),
            ("output_hc_down".into(), vec![STREAM_RANK, wide]),
            ("output_hc_up".into(), vec![wide, STREAM_RANK]),
        ];
        shapes.extend(["key", "query", "conv"].map(|norm| (format!("blk.1.ple_norm_{norm}"), vec![wide])));
        for layer in 0..self.layers {
            for block in ["attn", "ffn"] {
                shapes.extend([
                    (format!("blk.{layer}.hc_{block}_norm"), vec![wide]),
                    (format!("blk.{layer}.hc_{block}_down_inject"), vec![STREAM_RANK + STREAMS, wide]),
                    (format!("blk.{layer}.hc_{block}_up"), vec![wide, STREAM_RANK]),
                ]);
            }
            if layer % 4 == 3 {
                shapes.extend([
                    (format!("blk.{layer}.indexer.q_proj"), vec![INDEXER_HEADS * INDEXER_HEAD_SIZE, width]),
                    (format!("blk.{layer}.indexer.k_proj"), vec![INDEXER_HEAD_SIZE, width]),
                    (format!("blk.{layer}.indexer.q_norm"), vec![INDEXER_HEAD_SIZE]),
                    (format!("blk.{layer}.indexer.k_norm"), vec![INDEXER_HEAD_SIZE]),
                ]);
            }
        }
        shapes.into_iter().map(|(name, shape)| (name + ".weight", shape)).collect()
    }

    fn mixer_shapes(&self, layer: usize) -> Vec<(&'static str, Vec<usize>)> {
        let (width, [heads, kv_heads, value_heads]) = (self.width, self.heads);
        if layer % 4 == 3 {
            return vec![
                ("attn_q.weight", vec![2 * heads * HEAD_SIZE, width]),
                ("attn_k.weight", vec![kv_heads * HEAD_SIZE, width]),
                ("attn_v.weight", vec![kv_heads * HEAD_SIZE, width]),
                ("attn_q_norm.weight", vec![HEAD_SIZE]),
                ("attn_k_norm.weight", vec![HEAD_SIZE]),
                ("attn_output.weight", vec![width, heads * HEAD_SIZE]),
            ];
        }
        let (values, channels) = (value_heads * DELTA_HEAD_SIZE, (2 * KEY_HEADS + value_heads) * DELTA_HEAD_SIZE);
        let beta_alpha = if self.architecture == "qwen3next" { "ssm_ba.weight" } else { "ssm_beta_alpha.weight" };
        vec![
            ("attn_qkv.weight", vec![channels, width]),
            ("attn_gate.weight", vec![values, width]),
            (beta_alpha, vec![2 * value_heads, width]),
            ("ssm_conv1d.weight", vec![channels, 4]),
            ("ssm_a", vec![value_heads]),
            ("ssm_dt.bias", vec![value_heads]),
            ("ssm_norm.weight", vec![DELTA_HEAD_SIZE]),
            ("ssm_out.weight", vec![width, values]),
        ]
    }

    fn ffn_shapes(&self) -> Vec<(&'static str, Vec<usize>)> {
        let (wide, narrow) = (vec![self.ffn_size, self.width], vec![self.width, self.ffn_size]);
        let Some((experts, _)) = self.experts else {
            return vec![("ffn_gate.weight", wide.clone()), ("ffn_up.weight", wide), ("ffn_down.weight", narrow)];
        };
        let of_each = |shape: &[usize]| [&[experts], shape].concat();
        vec![
            ("ffn_gate_inp.weight", vec![experts, self.width]),
            ("ffn_gate_exps.weight", of_each(&wide)),
            ("ffn_up_exps.weight", of_each(&wide)),
            ("ffn_down_exps.weight", of_each(&narrow)),
            ("ffn_gate_inp_shexp.weight", vec![self.width]),
            ("ffn_gate_shexp.weight", wide.clone()),
            ("ffn_up_shexp.weight", wide),
            ("ffn_down_shexp.weight", narrow),
        ]
    }
}
