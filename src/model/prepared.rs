//! Opens a prepared file, and shows `prepare` the parts of a model that it carries over.

use std::path::Path;

use super::families::Role;
use super::sketch::{CONTAINER, HOT_SHARES, PICKED_SHARES, Sketch, Sketches, record_words, stored_words};
use super::{Matrix, Quantisation, Weights, from_folder, from_gguf, mtp, spare};
use crate::Result;
use crate::format::block::Format;
use crate::format::gguf::{Element, Gguf, Keys, Metadata};
use crate::format::locate::Location;
use crate::format::prepared::{self, Container, PREFIX, damaged, key};
use crate::format::safetensors;
use crate::format::tensor::{Tensor, Tensors};

/// What a prepared file adds to each layer.
pub(crate) mod part {
    /// A record for each neuron: its gate, up and down rows.
    pub(crate) const NEURONS: &str = "neurons";
    pub(crate) const COUNTS: &str = "counts";
    pub(crate) const REDUCE: &str = "fc1";
    pub(crate) const EXPAND: &str = "fc2";
    pub(crate) const SKETCH: &str = "sketch";
    pub(crate) const SKETCH_INPUT: &str = "sketch_input";
}

/// What skipping cost in a trial: [`Sketches::layer_kl`], then [`Sketches::kl`].
pub(crate) const SKETCH_KL: &str = "emberline.sketch_kl";

/// A file of format version 1 holds the mean KL on its own calibration text. Times this, it stands for the KL on the
/// costliest kind of text. docs/quality.md has the ratios that were measured.
const VERSION_1_KL_FACTOR: f32 = 5.0;

pub(crate) fn sketch_kl_length(layers: usize) -> usize {
    layers + HOT_SHARES.len() * PICKED_SHARES.len()
}

/// The rows of a record, in order.
const RECORD: [Role; 3] = [Role::Gate, Role::Up, Role::DownByNeuron];
/// Stands among the types of a record for a row that it lacks.
pub(crate) const NO_ROW: u32 = u32::MAX;

pub(crate) fn tensor_name(layer: usize, part: &str) -> String {
    format!("{PREFIX}blk.{layer}.{part}")
}

/// What a role is called in a prepared file of any family, if not by its source's name.
pub(super) fn role_name(role: Role, layer: usize) -> Option<String> {
    let part = match role {
        Role::Gate => "neurons.gate",
        Role::Up => "neurons.up",
        Role::DownByNeuron => "neurons.down",
        Role::PredictorReduce => part::REDUCE,
        Role::PredictorExpand => part::EXPAND,
        _ => return None,
    };
    Some(tensor_name(layer, part))
}

pub(super) fn open(container: Container, gguf: Gguf) -> Result<Weights> {
    let Gguf { metadata, powerinfer, mut tensors } = gguf;
    let path = metadata.path();
    let types = metadata.integers(key::NEURON_TYPES)?.unwrap_or_default();
    let mut counts = Vec::new();
    for (layer, types) in types.chunks(RECORD.len()).enumerate() {
        let neurons = split_records(&metadata, &mut tensors, layer, types)?;
        counts.push(take_floats(&metadata, &mut tensors, &tensor_name(layer, part::COUNTS), neurons, 0.0)?);
    }
    let is_sketch = |name: &String| name.starts_with(PREFIX) && name.contains(part::SKETCH);
    let (sketches, tensors): (Tensors, Tensors) = tensors.into_iter().partition(|(name, _)| is_sketch(name));
    let mut weights = if container == Container::Safetensors {
        let config = prepared::source_file(&metadata, "config.json")?.unwrap_or_default();
        let config =
            serde_json::from_str(config).map_err(|it| damaged(&metadata, format_args!("config.json: {it}")))?;
        from_folder::assemble(path, path, config, || Ok(tensors), quantisation(&metadata)?)?
    } else {
        from_gguf::assemble(&metadata, powerinfer, tensors)?
    };
    if counts.len() != weights.layers.len() || weights.has_experts() {
        return Err(damaged(&metadata, format_args!("key {:?} does not cover every layer", key::NEURON_TYPES)));
    }
    weights.set_firing_counts(counts);
    weights.counted_tokens = metadata.integer(key::COUNTED_TOKENS)?.filter(|tokens| *tokens > 0);
    weights.sketches = (!sketches.is_empty()).then(|| read_sketches(&metadata, sketches, &weights)).transpose()?;
    Ok(weights)
}

fn read_sketches(metadata: &Metadata, mut tensors: Tensors, weights: &Weights) -> Result<Sketches> {
    let (layers, width) = (weights.layers.len(), weights.config.hidden_size);
    if weights.config.is_relu() {
        return Err(damaged(metadata, "a ReLU model has sketches"));
    }
    let mut layer_kl = take_floats(metadata, &mut tensors, SKETCH_KL, sketch_kl_length(layers), 0.0)?;
    let mut measured = layer_kl.split_off(layers);
    if metadata.integer(key::VERSION)? == Some(1) {
        measured.iter_mut().for_each(|kl| *kl *= VERSION_1_KL_FACTOR);
    }
    let read = |layer: usize| {
        let neurons = weights.config.layers[layer].ffn.dense_size();
        let name = tensor_name(layer, part::SKETCH);
        let (records, shape) = take_bytes(metadata, &mut tensors, &name)?;
        if shape != [neurons, 4 * stored_words(width)] {
            return Err(damaged(metadata, format_args!("tensor {name:?} has the shape {shape:?}")));
        }
        let input = take_floats(metadata, &mut tensors, &tensor_name(layer, part::SKETCH_INPUT), 2 * width, f32::MIN)?;
        let columns = 4 * record_words(width) / CONTAINER.block_bytes();
        Ok(Sketch {
            records: Matrix::new(records.file, records.offset, CONTAINER, neurons, columns).with_stride(Some(shape[1])),
            input: input.into(),
        })
    };
    let kl = std::array::from_fn(|hot| measured.as_chunks().0[hot]);
    Ok(Sketches { layers: (0..layers).map(read).collect::<Result<_>>()?, layer_kl, kl })
}

fn quantisation(metadata: &Metadata) -> Result<Quantisation> {
    metadata.string(key::QUANTISATION)?.unwrap_or_default().parse().map_err(|error| damaged(metadata, error))
}

/// Takes a tensor of `rows × columns` bytes, and checks that the file holds them all.
pub(super) fn take_bytes(metadata: &Metadata, tensors: &mut Tensors, name: &str) -> Result<(Tensor, [usize; 2])> {
    let tensor = tensors.remove(name).ok_or_else(|| damaged(metadata, format_args!("tensor {name:?} is missing")))?;
    match (&tensor.format, &tensor.shape[..]) {
        (Err(kind), &[rows, columns]) if kind == Element::BYTE_NAME && rows > 0 && columns > 0 => {
            if rows.saturating_mul(columns) > tensor.file.len() - tensor.offset {
                return Err(damaged(metadata, format_args!("tensor {name:?} runs past the end")));
            }
            Ok((tensor, [rows, columns]))
        }
        _ => Err(damaged(metadata, format_args!("tensor {name:?} is not a matrix of bytes"))),
    }
}

/// Replaces a layer's records with a view of each of their rows, and returns their number.
fn split_records(metadata: &Metadata, tensors: &mut Tensors, layer: usize, types: &[i64]) -> Result<usize> {
    /// Whole blocks of every format.
    const COLUMNS: usize = 256;
    let name = tensor_name(layer, part::NEURONS);
    let (records, [neurons, record_bytes]) = take_bytes(metadata, tensors, &name)?;
    let mut rows = Vec::new();
    for (role, &id) in RECORD.into_iter().zip(types).filter(|(_, id)| **id != i64::from(NO_ROW)) {
        let format = Format::ALL.into_iter().find(|format| i64::from(format.gguf_id()) == id);
        rows.push((role, format.ok_or_else(|| damaged(metadata, format_args!("{name:?} has the type {id}")))?));
    }
    let bytes = |columns| rows.iter().map(|(_, format)| format.file_bytes(columns)).sum::<usize>();
    let width = record_bytes * COLUMNS / bytes(COLUMNS).max(1);
    if bytes(width) != record_bytes || rows.iter().any(|(_, format)| !width.is_multiple_of(format.block_weights())) {
        return Err(damaged(metadata, format_args!("the records of {name:?} are not whole rows")));
    }
    let mut offset = records.offset;
    for (role, format) in rows {
        let (shape, row_stride) = (vec![neurons, width], Some(record_bytes));
        let view = Tensor { shape, format: Ok(format), offset, row_stride, ..records.clone() };
        tensors.extend(role_name(role, layer).map(|name| (name, view)));
        offset += format.file_bytes(width);
    }
    Ok(neurons)
}

/// Takes a tensor of so many floats, all finite and none below `least`.
fn take_floats(metadata: &Metadata, tensors: &mut Tensors, name: &str, length: usize, least: f32) -> Result<Vec<f32>> {
    let tensor = tensors.remove(name).filter(|it| it.format == Ok(Format::F32) && it.shape == [length]);
    let values = tensor.map(|it| Matrix::new(it.file, it.offset, Format::F32, 1, length).read_vector()).transpose()?;
    let values = values.filter(|values| values.iter().all(|value| value.is_finite() && *value >= least));
    values.ok_or_else(|| damaged(metadata, format_args!("tensor {name:?} does not hold {length} valid numbers")))
}

/// A model with what it was read from, less anything that an earlier `prepare` added.
pub(crate) struct Original {
    pub weights: Weights,
    /// Those that the matrices of `weights` lie in.
    pub tensors: Tensors,
    /// As a prepared file holds them. A folder's files are not yet among them.
    pub keys: Keys,
}

impl Original {
    pub(crate) fn open(location: &Location, quantisation: Quantisation) -> Result<Self> {
        let mut original = match location {
            Location::Gguf(path) => Self::from_gguf(path)?,
            Location::Folder(folder) => {
                let (path, config) = from_folder::read_config(folder)?;
                let tensors = safetensors::open(folder)?;
                let weights = from_folder::assemble(folder, &path, config, || Ok(tensors.clone()), quantisation)?;
                let mut keys = Keys::default();
                keys.string(key::SOURCE, Container::Safetensors.name());
                keys.string(key::QUANTISATION, &quantisation.to_string());
                Self { weights, tensors, keys }
            }
        };
        let has_head = matches!(original.weights.mtp, Some(Ok(_)));
        let is_used = |name: &str| !spare::is_spare(name) || (has_head && mtp::is_of_head(name));
        original.tensors.retain(|name, _| !name.starts_with(PREFIX) && is_used(name));
        original.keys.string(key::ARCHITECTURE, prepared::ARCHITECTURE);
        original.keys.integer(key::VERSION, prepared::VERSION as u32);
        Ok(original)
    }

    /// Whether the output head is the embedding.
    pub(crate) fn is_tied(&self) -> bool {
        self.tensors.values().any(|it| self.weights.output.starts(it) && self.weights.embedding.starts(it))
    }

    fn from_gguf(path: &Path) -> Result<Self> {
        let gguf = Gguf::open(path)?.with_later_parts()?;
        let mut keys = gguf.metadata.to_keys()?;
        let is_layout = |name: &str| name.starts_with("split.") || name == "general.alignment";
        let is_added = |name: &str| name.starts_with(PREFIX) && !name.starts_with("emberline.source.");
        keys.0.retain(|name, _| !is_layout(name) && !is_added(name));
        if Container::of(&gguf.metadata)?.is_none() {
            keys.string(key::SOURCE, if gguf.powerinfer { Container::PowerInfer } else { Container::Gguf }.name());
            keys.string(key::SOURCE_ARCHITECTURE, gguf.metadata.string(key::ARCHITECTURE)?.unwrap_or_default());
        }
        Ok(Self { tensors: gguf.tensors.clone(), weights: from_gguf::read(gguf)?, keys })
    }
}
