//! Assembles a kernel's WGSL from the files in `shaders/`.
//!
//! | Directive | Meaning |
//! |---|---|
//! | `#import path` | Includes `lib/path.wgsl`, once. `$NAME` stands for a defined name |
//! | `#if X`, `#if !X`, `#else`, `#endif` | X is a flag, or a number that is not zero |
//! | `#unroll i COUNT`, `#end` | Repeats a block, with `i` a constant |
//! | `#buffer read\|write\|uniform name: type` | A binding, which Rust supplies by name |
//! | `#param name`, `#param name: f32` | A field of the uniform `params` |
//!
//! Defined numbers become WGSL constants, so that no value is typed twice.

use std::collections::BTreeMap;
use std::fmt::Write;

macro_rules! files {
    ($($path:literal)*) => { [$(($path, include_str!(concat!("../../shaders/", $path, ".wgsl")))),*] };
}

pub(super) const FILES: &[(&str, &str)] = &files!(
    "add_bias" "append" "attention" "attention_cooperative" "compact" "copy" "count" "energy" "head_norms" "neurons"
    "post" "gemm_input" "gemv_input" "gemm_cooperative" "gemm_tiled" "gemv" "gemv_transposed" "top_k" "sum_lanes"
    "lib/activation" "lib/batch" "lib/bias" "lib/cache" "lib/cooperative" "lib/input" "lib/list" "lib/mask" "lib/quantised"
    "lib/sixteen_bits" "lib/source" "lib/splits" "lib/counters" "lib/threads" "lib/tile_weights" "lib/weights"
    "keep_path" "lib/firing" "lib/halves" "lib/pages" "lib/tree" "lib/window"
    "lib/epilogue/activate" "lib/epilogue/gated" "lib/epilogue/glu" "lib/epilogue/rope" "lib/epilogue/store" "lib/epilogue/threshold"
    "lib/format/bf16" "lib/format/f16" "lib/format/f32" "lib/format/q4_0" "lib/format/q4_k" "lib/format/q5_0"
    "lib/format/q6_k" "lib/format/q8_0" "lib/format/q4_1" "lib/format/q5_1" "lib/format/q2_k" "lib/format/q3_k"
    "lib/format/q5_k" "lib/format/iq4_nl" "lib/format/iq4_xs" "lib/format/mxfp4" "lib/levels"
    "delta_convolve" "delta_gate" "delta_rule" "lib/delta_net" "lib/output_gate" "lib/sigmoid"
    "delta_chunked" "delta_solve" "lib/history" "lib/delta_tiles" "order_experts"
    "lib/format/iq3_s" "lib/format/iq3_xxs" "lib/format/iq2_s" "lib/format/iq2_xs" "lib/format/iq2_xxs"
    "lib/format/iq1_s" "lib/format/iq1_m" "lib/format/q2_0" "lib/codebook"
    "mamba_convolve" "mamba_gate" "mamba_scan" "lib/mamba" "lib/convolution" "lib/recurrent_state"
    "add_normalised" "latent_rows" "layer_embedding" "route_heads" "lib/append_pair" "lib/rotations" "lib/sinks"
    "stream_mix" "stream_norms" "lib/streams" "lib/store_input" "ngram_convolve" "ngram_gate"
    "indexer_append" "indexer_scores" "indexer_select" "lib/block_keys" "lib/slots" "lib/sparse"
    "pick" "sketch_input" "sketch_scores" "lib/sketch"
    "group" "combine" "move_experts" "route" "lib/experts" "lib/ranks" "lib/routed" "lib/shards" "lib/tile_tokens"
    "lib/state_line" "lib/guess_experts" "lib/prefetch"
    "gather_common" "lib/look_up" "lib/segment_tiles" "lib/weight_halves" "lib/rows/listed" "lib/rows/strided"
    "attention_tiled" "gemm_integer" "lib/byte_dots" "lib/thread_tile" "lib/tile_floats" "lib/tile_halves"
);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Define {
    Flag,
    Number(u32),
    Name(String),
}

/// A kernel with all that is fixed when it is compiled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub kernel: &'static str,
    pub defines: BTreeMap<&'static str, Define>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    Uniform,
}

#[derive(Default)]
pub(super) struct ShaderSource {
    pub wgsl: String,
    /// In the order of their binding numbers.
    pub buffers: Vec<(&'static str, Access)>,
    /// Names and types.
    pub params: Vec<(&'static str, &'static str)>,
}

/// The name of the binding that holds the `#param`s.
pub(super) const PARAMS: &str = "params";

impl Variant {
    /// Panics on a malformed shader: they are part of the binary, and the tests assemble each.
    pub(super) fn assemble(&self) -> ShaderSource {
        let mut assembler =
            Assembler { variant: self, header: String::new(), imported: Vec::new(), source: ShaderSource::default() };
        assembler.include(self.kernel);
        if !assembler.source.params.is_empty() {
            let fields = assembler.source.params.iter().map(|(name, kind)| format!("{name}: {kind}, "));
            assembler.emit(&format!("struct Params {{ {} }}", fields.collect::<String>()));
            assembler.bind(PARAMS, Access::Uniform, "Params");
        }
        for (name, define) in &self.defines {
            if let Define::Number(value) = define {
                assembler.emit(&format!("const {name} = {value}u;"));
            }
        }
        ShaderSource { wgsl: assembler.header + &assembler.source.wgsl, ..assembler.source }
    }
}

struct Assembler<'a> {
    variant: &'a Variant,
    /// WGSL wants its `enable` lines first.
    header: String,
    imported: Vec<String>,
    source: ShaderSource,
}

impl Assembler<'_> {
    fn include(&mut self, path: &str) {
        if self.imported.iter().all(|it| it != path) {
            self.imported.push(path.into());
            let (_, text) = FILES.iter().find(|(it, _)| *it == path).unwrap_or_else(|| panic!("no shader {path}"));
            self.expand(&text.lines().collect::<Vec<_>>());
        }
    }

    fn emit(&mut self, line: &str) {
        let _ = writeln!(if line.starts_with("enable ") { &mut self.header } else { &mut self.source.wgsl }, "{line}");
    }

    fn bind(&mut self, name: &'static str, access: Access, kind: &str) {
        let space = match access {
            Access::Read => "storage, read",
            Access::Write => "storage, read_write",
            Access::Uniform => "uniform",
        };
        self.emit(&format!("@group(0) @binding({}) var<{space}> {name}: {kind};", self.source.buffers.len()));
        self.source.buffers.push((name, access));
    }

    /// A flag counts as 1, and what is not defined as 0.
    fn number(&self, word: &str) -> u32 {
        match self.variant.defines.get(word) {
            Some(Define::Number(value)) => *value,
            Some(_) => 1,
            None => word.parse().unwrap_or(0),
        }
    }

    fn expand(&mut self, mut lines: &[&'static str]) {
        while let Some(&line) = lines.split_off_first() {
            let Some(directive) = line.strip_prefix('#') else {
                self.emit(line);
                continue;
            };
            let directive = directive.split("//").next().unwrap_or_default();
            let (words, kind) = directive.split_once(':').unwrap_or((directive, "u32"));
            match words.split_whitespace().collect::<Vec<_>>()[..] {
                ["import", path] => match path.split_once('$').map(|(it, name)| (it, &self.variant.defines[name])) {
                    Some((folder, Define::Name(name))) => self.include(&format!("lib/{folder}{name}")),
                    _ => self.include(&format!("lib/{path}")),
                },
                ["if", condition] => {
                    let (then, otherwise) = take_block(&mut lines);
                    let holds = (self.number(condition.trim_start_matches('!')) != 0) != condition.starts_with('!');
                    self.expand(if holds { then } else { otherwise });
                }
                ["unroll", name, count] => {
                    let (body, _) = take_block(&mut lines);
                    for index in 0..self.number(count) {
                        self.emit(&format!("{{ const {name} = {index}u;"));
                        self.expand(body);
                        self.emit("}");
                    }
                }
                ["buffer", "read", name] => self.bind(name, Access::Read, kind.trim()),
                ["buffer", "write", name] => self.bind(name, Access::Write, kind.trim()),
                ["buffer", "uniform", name] => self.bind(name, Access::Uniform, kind.trim()),
                ["param", name] => self.source.params.push((name, kind.trim())),
                _ => panic!("{}: cannot read `{line}`", self.variant.kernel),
            }
        }
    }
}

/// Takes the lines up to the end of the open block, as those before and after its `#else`.
fn take_block<'a>(lines: &mut &'a [&'static str]) -> (&'a [&'static str], &'a [&'static str]) {
    let all = *lines;
    let (mut depth, mut middle) = (0, None);
    for (index, line) in all.iter().enumerate() {
        match (line.split_whitespace().next(), depth) {
            (Some("#if" | "#unroll"), _) => depth += 1,
            (Some("#else"), 0) => middle = Some(index),
            (Some("#endif" | "#end"), 0) => {
                *lines = &all[index + 1..];
                return middle.map_or((&all[..index], &[]), |middle| (&all[..middle], &all[middle + 1..index]));
            }
            (Some("#endif" | "#end"), _) => depth -= 1,
            _ => {}
        }
    }
    panic!("a block of a shader is not closed")
}
