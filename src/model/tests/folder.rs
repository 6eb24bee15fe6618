use std::collections::BTreeMap;
use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::format::block::{self, Format};
use crate::format::gguf::testing::RawTensor;
use crate::format::mutation::mutants;
use crate::model::Activation;
use crate::model::testing::RandomModel;

const INDEX: &str = "model.safetensors.index.json";

/// From GGUF's names to those of transformers, in the order in which they must be replaced.
const RENAMES: [(&str, &str); 13] = [
    ("blk.", "model.layers."),
    ("token_embd", "model.embed_tokens"),
    ("attn_norm", "input_layernorm"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
];

/// A Hugging Face folder in the making.
struct Folder {
    config: Value,
    tensors: BTreeMap<String, RawTensor>,
}

/// Rows of 288 are longer than one step of quantising on load, and no multiple of it.
fn gguf_twin(format: Format) -> Writer {
    RandomModel { format, output_format: Some(format), head_size: 8, neurons: 288, ..RandomModel::default() }.writer()
}

impl Folder {
    /// The model of [`gguf_twin`], as transformers stores it.
    fn new(format: Format) -> Self {
        let convert = |(name, mut tensor): (String, RawTensor)| {
            if name.contains("attn_q") || name.contains("attn_k") {
                let rows: Vec<_> = tensor.bytes.chunks(format.file_bytes(64)).collect();
                let halves = rows.chunks(8).flat_map(|head| [0, 2, 4, 6, 1, 3, 5, 7].map(|row| head[row]));
                tensor.bytes = halves.flatten().copied().collect();
            }
            (RENAMES.iter().fold(name, |name, (from, to)| name.replace(from, to)), tensor)
        };
        let config = json!({
            "model_type": "llama", "hidden_size": 64, "intermediate_size": 288, "num_hidden_layers": 2,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 267,
            "max_position_embeddings": 256, "rms_norm_eps": 1e-5, "rope_scaling": null,
        });
        Self { config, tensors: gguf_twin(format).tensors.into_iter().map(convert).collect() }
    }

    fn with_config(changes: Value) -> Self {
        let mut folder = Self::new(Format::BF16);
        folder.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        folder
    }

    fn without(mut self, tensor: &str) -> Self {
        self.tensors.remove(tensor).unwrap();
        self
    }

    fn with_vector(mut self, name: &str) -> Self {
        self.tensors.insert(name.into(), self.tensors["model.norm.weight"].clone());
        self
    }

    fn write(&self, shards: usize) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
        write("config.json", self.config.to_string().as_bytes());
        let mut weight_map = BTreeMap::new();
        for shard in 0..shards {
            let file = if shards == 1 { "model.safetensors".into() } else { format!("shard-{shard}.safetensors") };
            let views = self.tensors.iter().skip(shard).step_by(shards).map(|(name, tensor)| {
                weight_map.insert(name, file.clone());
                let dtype = match tensor.type_id {
                    0 => Dtype::F32,
                    1 => Dtype::F16,
                    30 => Dtype::BF16,
                    _ => Dtype::I16,
                };
                (name, TensorView::new(dtype, tensor.shape.clone(), &tensor.bytes).unwrap())
            });
            write(&file, &safetensors::serialize(views, None).unwrap());
        }
        if shards > 1 {
            write(INDEX, json!({ "weight_map": weight_map }).to_string().as_bytes());
        }
        folder
    }

    fn open(&self) -> Result<Weights> {
        open_folder(&self.write(1), Quantisation::None)
    }
}

fn open_folder(folder: &TempDir, quantisation: Quantisation) -> Result<Weights> {
    Weights::open(&Location::Folder(folder.path().into()), quantisation)
}

#[test]
fn one_file_or_shards_give_the_same_model_as_gguf() {
    for (format, shards) in [(Format::F32, 1), (Format::F16, 1), (Format::BF16, 1), (Format::BF16, 3)] {
        let weights = open_folder(&Folder::new(format).write(shards), Quantisation::None).unwrap();
        let twin = gguf_twin(format);
        assert_holds(&weights, &twin);
        assert_eq!(format!("{:?}", weights.config), format!("{:?}", open(&twin).unwrap().config));
    }
}

#[test]
fn quantising_on_load_is_quantising_then_packing() {
    let folder = Folder::new(Format::BF16).write(1);
    for (quantisation, layer_format) in [(Quantisation::Q8_0, Format::Q8_0), (Quantisation::Q4_0, Format::Q4_0)] {
        let mut expected = gguf_twin(Format::BF16);
        for (name, tensor) in expected.tensors.iter_mut().filter(|it| !it.0.contains("norm") && !it.0.contains("embd"))
        {
            let format = if name == "output.weight" { Format::Q8_0 } else { layer_format };
            let mut values = vec![0.0; tensor.bytes.len() / 2];
            block::dequantise(Format::BF16, &tensor.bytes, &mut values);
            (tensor.type_id, tensor.bytes) = (format.gguf_id(), vec![0; format.file_bytes(values.len())]);
            block::quantise(format, &values, &mut tensor.bytes);
        }
        let weights = open_folder(&folder, quantisation).unwrap();
        assert_holds(&weights, &expected);

        let Down::ByOutput(down) = &weights.layers[0].dense().down else { panic!("`down` is stored by output") };
        let [mut cut, mut expected_cut] = [0, 1].map(|filler| vec![filler; layer_format.packed_bytes(96)]);
        down.pack_row(0, 64..160, &mut cut);
        let blocks = &expected.tensors["blk.0.ffn_down.weight"].bytes[layer_format.file_bytes(64)..];
        block::pack(layer_format, &blocks[..layer_format.file_bytes(96)], &mut expected_cut);
        assert_eq!(cut, expected_cut);
    }
}

#[test]
fn either_tied_matrix_stands_in_for_the_other() {
    let untied = Folder::new(Format::BF16).open().unwrap();
    for (absent, kept) in [("lm_head.weight", &untied.embedding), ("model.embed_tokens.weight", &untied.output)] {
        let folder = Folder::with_config(json!({ "tie_word_embeddings": true })).without(absent).write(1);
        let Weights { embedding, output, .. } = open_folder(&folder, Quantisation::Q4_0).unwrap();
        assert_eq!([embedding.row(266), output.row(266)], [kept.row(266), kept.row(266)]);
        assert_eq!([embedding.format, output.format], [Format::BF16, Format::Q8_0]);
        assert_refused(Folder::new(Format::BF16).without(absent).open(), &format!("{absent:?} is missing"));
    }
}

#[test]
fn rope_is_read_from_old_and_new_configurations() {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    });
    for (config, expected) in [
        (json!({ "rope_theta": 16 }), [1.0, 0.5, 0.25, 0.125]),
        (json!({ "rope_parameters": { "rope_type": "default", "rope_theta": 16.0 } }), [1.0, 0.5, 0.25, 0.125]),
        (json!({ "rope_scaling": {}, "rope_parameters": { "rope_theta": 16.0 } }), [1.0, 0.5, 0.25, 0.125]),
        (json!({ "rope_scaling": llama3, "original_max_position_embeddings": 1e6 }), [1.0, 0.1, 0.01, 0.001]),
        (json!({ "rope_scaling": { "type": "linear", "factor": 2.0 } }), [0.5, 0.05, 0.005, 0.0005]),
        // As transformers computes them: one pair is kept, one blended, and two stretched.
        (json!({ "rope_scaling": llama3 }), [1.0, 0.04275118, 0.00125, 0.000125]),
    ] {
        assert_close(&Folder::with_config(config).open().unwrap().config.rope.frequencies, &expected);
    }
}

#[test]
fn harmless_variations_are_accepted() {
    let config = json!({ "model_type": "mistral", "sliding_window": 256, "hidden_act": "relu" });
    let folder = Folder::with_config(config).with_vector("model.layers.0.self_attn.rotary_emb.inv_freq");
    assert_eq!(folder.open().unwrap().config.layers[0].ffn.activation().unwrap(), Activation::Relu);
}

#[test]
fn what_would_give_wrong_output_is_refused() {
    for (config, expected) in [
        (
            json!({ "model_type": "gpt2" }),
            "architecture \"gpt2\" (supported: llama, mistral, qwen2, qwen3, mixtral, turbosparsemixtral,",
        ),
        (json!({ "model_type": "deepseek_v4" }), "architecture \"deepseek_v4\""),
        (json!({ "model_type": "inkling" }), "architecture \"inkling\""),
        (json!({ "model_type": "falcon", "alibi": true }), "ALiBi (alibi is true)"),
        (json!({ "model_type": "falcon", "parallel_attn": false }), "parallel_attn is false"),
        (json!({ "model_type": "opt", "do_layer_norm_before": false }), "after their layer, as in OPT-350M"),
        (json!({ "model_type": "opt", "word_embed_proj_dim": 32 }), "embeddings of another width"),
        (json!({ "mlp_bias": true }), "biases in a gated feed-forward layer"),
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 4.0 } }), "type \"dynamic\""),
        (json!({ "rope_scaling": { "rope_type": "llama3", "factor": 4.0 } }), "\"low_freq_factor\" is missing"),
        (json!({ "rope_parameters": { "full_attention": {} } }), "from layer to layer"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "already quantised"),
        (json!({ "model_type": "mistral", "layer_types": ["full_attention", "chunked"] }), "type \"chunked\""),
        (json!({ "hidden_act": "xielu" }), "activation \"xielu\""),
        (json!({ "hidden_size": "64" }), "key \"hidden_size\""),
        (json!({ "num_attention_heads": 0 }), "num_attention_heads is 0"),
        (json!({ "vocab_size": 268 }), "shape [267, 64], but the model needs [268, 64]"),
    ] {
        assert_refused(Folder::with_config(config).open(), expected);
    }
    let sound = || Folder::new(Format::BF16);
    assert_refused(sound().with_vector("model.layers.0.self_attn.q_proj.bias").open(), "q_proj.bias");
    assert_refused(sound().with_vector("score.weight").open(), "tensor \"score.weight\"");
    let mut integers = sound();
    integers.tensors.get_mut("lm_head.weight").unwrap().type_id = u32::MAX;
    assert_refused(integers.open(), "type I16 of tensor \"lm_head.weight\"");
}

#[test]
fn a_key_that_changes_the_output_is_refused_by_name_unless_it_is_neutral() {
    for (key, neutral, other) in [
        ("architectures", json!(["LLaMAForCausalLM"]), json!(["LlamaForSequenceClassification"])),
        ("architectures", json!(["MistralForCausalLM"]), json!(["MiniCPMForCausalLM"])),
        ("architectures", json!(["LlamaForCausalLMWithValueHead"]), json!(["LlamaModel"])),
        ("architectures", json!([]), json!(["LlamaForCausalLMEagle3"])),
        ("is_causal", json!(true), json!(false)),
        ("use_bidirectional_attention", json!(false), json!("all")),
        ("scale_emb", json!(1), json!(12)),
        ("scale_depth", json!(2f64.sqrt()), json!(1.4)),
        ("dim_model_base", json!(64), json!(256)),
        ("embedding_multiplier", json!(1.0), json!(12.0)),
        ("residual_multiplier", json!(1.0), json!(0.22)),
        ("attention_multiplier", json!(0.353_553), json!(0.125)),
        ("logits_scaling", json!(1), json!(8)),
        ("final_logit_softcapping", Value::Null, json!(30.0)),
        ("n_group", json!(0), json!(8)),
        ("n_group", json!(1), json!(2)),
        ("clip_qkv", Value::Null, json!(8)),
        ("no_rope_layers", json!([1, 1]), json!([1, 0])),
        ("rope_interleaved", json!(false), json!(true)),
        ("hidden_activation", json!("silu"), json!("gelu_pytorch_tanh")),
        ("layer_types", json!(["full_attention", "full_attention"]), json!(["full_attention", "linear_attention"])),
    ] {
        assert_holds(&Folder::with_config(json!({ key: neutral })).open().unwrap(), &gguf_twin(Format::BF16));
        assert_refused(Folder::with_config(json!({ key: other })).open(), key);
    }
}

#[test]
fn spare_tensors_are_left_out_and_others_are_refused() {
    let sound = || Folder::with_config(json!({ "architectures": ["LlamaForCausalLM"], "num_nextn_predict_layers": 1 }));
    for name in
        ["v_head.summary.bias", "mtp.fc.weight", "model.mtp.norm.weight", "score.weight", "model.layers.2.enorm.weight"]
    {
        assert_holds(&sound().with_vector(name).open().unwrap(), &gguf_twin(Format::BF16));
    }
    for name in ["lm_head.bias", "model.layers.0.self_attn.q_norm.weight", "model.layers.3.enorm.weight"] {
        assert_refused(sound().with_vector(name).open(), name);
    }
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    let sound = Folder::new(Format::BF16);
    let shard = fs::read(sound.write(2).path().join("shard-0.safetensors")).unwrap();
    for (file, content, expected) in [
        ("config.json", None, "no config.json"),
        ("config.json", Some(&b"{\"model_type\": "[..]), "config.json: EOF"),
        (INDEX, None, "no model.safetensors or"),
        (INDEX, Some(br#"{"weight_map": {"x": "../shard-0.safetensors"}}"#), "not a file in this folder"),
        ("shard-1.safetensors", None, "shard-1.safetensors"),
        ("shard-1.safetensors", Some(&shard), "also in another shard"),
        ("shard-0.safetensors", Some(&shard[..shard.len() - 1]), "truncated"),
        ("shard-0.safetensors", Some(&shard[..100]), "truncated"),
        ("shard-0.safetensors", Some(&(5u64 << 20).to_le_bytes()), "header is over 4"),
        ("config.json", Some(&vec![b' '; 2 << 20]), "is over 1"),
    ] {
        let folder = sound.write(2);
        let path = folder.path().join(file);
        content.map_or_else(|| fs::remove_file(&path), |content| fs::write(&path, content)).unwrap();
        assert_refused(open_folder(&folder, Quantisation::None), expected);
    }
}

#[test]
fn json_may_start_with_a_byte_order_mark() {
    let sound = Folder::new(Format::BF16);
    let folder = sound.write(1);
    fs::write(folder.path().join("config.json"), format!("\u{feff}{}\r\n", sound.config)).unwrap();
    assert_eq!(open_folder(&folder, Quantisation::None).unwrap().config.layers[0].ffn.dense_size(), 288);
}

#[test]
fn damage_never_causes_a_panic() {
    let mut small = Folder::with_config(json!({ "num_hidden_layers": 1 }));
    small.tensors.retain(|name, _| !name.contains("layers.1."));
    for file in ["config.json", "model.safetensors"] {
        let folder = small.write(1);
        let path = folder.path().join(file);
        let sound = fs::read(&path).unwrap();
        assert_some_open_and_all_of_those_are_whole(mutants(&sound, sound.len().min(1200), 1000).map(|bytes| {
            // Replaced, not rewritten: the last model may still have it open.
            fs::remove_file(&path).and_then(|()| fs::write(&path, bytes)).unwrap();
            open_folder(&folder, Quantisation::Q8_0)
        }));
    }
}
