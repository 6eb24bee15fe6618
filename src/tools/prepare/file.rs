//! Writes a prepared file. docs/prepared-format.md describes it.

use rayon::prelude::*;

use super::layer::{Extra, Fitted, dense_block, input_rows};
use crate::Result;
use crate::format::block::{self, Format};
use crate::format::file::Gatherer;
use crate::format::gguf::{Element, Slot, Writer};
use crate::format::prepared::CLUSTER_NEURONS;
use crate::format::prepared::key;
use crate::format::tensor::Tensor;
use crate::model::prepared::{NO_ROW, Original, part, tensor_name};
use crate::model::{DenseWeights, Down, GateBias, LayerWeights, Matrix};
use crate::tools::destination::Destination;

/// What a thread gathers before it writes.
const JOB_BYTES: usize = 1 << 20;
/// Room in the header for each layer's new tensors, and once more for the new keys.
const SPARE_BYTES: usize = 12 * Writer::entry_bytes(40);

/// A layer's matrices, by what becomes of them.
struct Fates<'a> {
    /// Copied, or quantised if they would be on load.
    kept: Vec<&'a Matrix>,
    /// Those with a value for each neuron, which move with their neurons.
    reordered: Vec<&'a GateBias>,
    replaced: Vec<&'a Matrix>,
}

impl<'a> Fates<'a> {
    fn of(layer: &'a LayerWeights) -> Self {
        // Every field is named, so that a new one cannot keep the neurons' old order unnoticed.
        let LayerWeights {
            vectors: _,
            projections,
            attention_output,
            latent: _,
            layer_embedding: _,
            dense: _,
            moe: _,
            connections: _,
            indexer: _,
            ngrams: _,
        } = layer;
        let dense @ DenseWeights {
            gate: _,
            gate_bias,
            up: _,
            down: Down::ByOutput(down) | Down::ByNeuron(down),
            predictor,
            firing_counts: _,
        } = dense_block(layer);
        let predictor = predictor.iter().flat_map(|predictor| [&predictor.reduce, &predictor.expand]);
        Self {
            kept: projections.iter().chain(attention_output).collect(),
            reordered: gate_bias.iter().collect(),
            replaced: input_rows(dense).into_iter().flatten().chain([down]).chain(predictor).collect(),
        }
    }
}

pub(super) struct PreparedFile<'a> {
    destination: &'a Destination,
    original: &'a Original,
    writer: Writer<'a>,
    /// Of the gate, up and down rows of each layer so far.
    types: Vec<u32>,
}

impl<'a> PreparedFile<'a> {
    /// Writes every tensor that the profile does not change.
    pub(super) fn start(destination: &'a Destination, original: &'a Original, down_formats: &[Format]) -> Result<Self> {
        let Original { weights, tensors, keys } = original;
        let fates: Vec<_> = weights.layers.iter().map(Fates::of).collect();
        let mut kept: Vec<_> = fates.iter().flat_map(|fates| fates.kept.iter().copied()).collect();
        let mut changed: Vec<_> = fates.iter().flat_map(|fates| fates.replaced.iter().copied()).collect();
        changed.extend(fates.iter().flat_map(|fates| &fates.reordered).map(|bias| &bias.stored));
        // A head that is also the embedding keeps its precision, and is quantised on load.
        kept.extend((!original.is_tied()).then_some(&weights.output));

        let mut copies = Vec::new();
        for (name, tensor) in tensors.iter().filter(|(_, tensor)| !changed.iter().any(|it| it.starts(tensor))) {
            // A model that opened has no use for a tensor that cannot be read.
            let Ok(stored) = tensor.format else { continue };
            let format = kept.iter().find(|matrix| matrix.starts(tensor)).map_or(stored, |matrix| matrix.format);
            copies.push((name, tensor, stored, format));
        }
        let copied = copies.iter().map(|(_, tensor, _, format)| Element::Weight(*format).bytes(&tensor.shape));
        let records = weights.dense_blocks().zip(down_formats).map(|(dense, down)| {
            let formats = input_rows(dense).into_iter().flatten().map(|matrix| matrix.format).chain([*down]);
            formats.map(|format| dense.gate.rows * format.file_bytes(dense.gate.columns)).sum::<usize>()
        });
        destination.check_room(copied.chain(records).sum::<usize>() as u64)?;

        let entries: usize = tensors.keys().map(|name| Writer::entry_bytes(name.len())).sum();
        let writer = Writer::new(&destination.file, keys, entries + (weights.layers.len() + 1) * SPARE_BYTES);
        let mut file = Self { destination, original, writer, types: Vec::new() };
        for (name, tensor, stored, format) in copies {
            let slot = file.add(name, &tensor.shape, Element::Weight(format))?;
            copy(tensor, stored, format, slot, destination)?;
        }
        Ok(file)
    }

    /// Lists a tensor. Its slot can be written at any time before the commit, even after [`Self::finish`].
    pub(super) fn add(&mut self, name: &str, shape: &[usize], element: Element) -> Result<Slot<'a>> {
        self.writer.add(name, shape, element).map_err(|error| self.destination.error(error))
    }

    fn write(&mut self, name: &str, shape: &[usize], element: Element, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), element.bytes(shape), "{name} is written whole");
        self.add(name, shape, element)?.write(0, bytes).map_err(|error| self.destination.error(error))
    }

    /// Layers come in their order.
    pub(super) fn add_layer(&mut self, index: usize, fitted: &Fitted) -> Result<()> {
        let (Fitted { order, down, counts, predictor, extras, .. }, original) = (fitted, self.original);
        let [gate, up] = input_rows(dense_block(&original.weights.layers[index]));
        let record = [gate, up, Some(down)];
        self.types.extend(record.map(|matrix| matrix.map_or(NO_ROW, |matrix| matrix.format.gguf_id())));
        self.write_rows(&tensor_name(index, part::NEURONS), &record.into_iter().flatten().collect::<Vec<_>>(), order)?;

        let floats = Element::Weight(Format::F32);
        let reordered =
            |values: &[f32]| order.iter().flat_map(|&it| values[it as usize].to_le_bytes()).collect::<Vec<_>>();
        let counts: Vec<_> = counts.iter().map(|&count| count as f32).collect();
        self.write(&tensor_name(index, part::COUNTS), &[order.len()], floats, &reordered(&counts))?;
        for vector in Fates::of(&original.weights.layers[index]).reordered {
            for (name, _) in original.tensors.iter().filter(|(_, tensor)| vector.stored.starts(tensor)) {
                self.write(name, &[order.len()], floats, &reordered(&vector.values))?;
            }
        }
        if let Some(predictor) = predictor {
            let unmoved: Vec<_> = (0..predictor.reduce.rows as u32).collect();
            self.write_rows(&tensor_name(index, part::REDUCE), &[&predictor.reduce], &unmoved)?;
            self.write_rows(&tensor_name(index, part::EXPAND), &[&predictor.expand], order)?;
        }
        for Extra { part, shape, element, bytes } in extras {
            self.write(&tensor_name(index, part), shape, *element, bytes)?;
        }
        Ok(())
    }

    /// Writes the rows in `order`. Those of several matrices go side by side, as bytes.
    fn write_rows(&mut self, name: &str, matrices: &[&Matrix], order: &[u32]) -> Result<()> {
        let row_bytes = |matrix: &Matrix| matrix.format.file_bytes(matrix.columns);
        let record: usize = matrices.iter().map(|matrix| row_bytes(matrix)).sum();
        let slot = match matrices {
            [matrix] => self.add(name, &[order.len(), matrix.columns], Element::Weight(matrix.format))?,
            _ => self.add(name, &[order.len(), record], Element::Byte)?,
        };
        let step = JOB_BYTES.div_ceil(record);
        // With nothing to quantise, more threads would only queue for the file.
        let converts = matrices.iter().any(|matrix| matrix.stored() != matrix.format);
        let jobs = order.par_chunks(step).enumerate().with_min_len(if converts { 1 } else { order.len() });
        jobs.try_for_each_init(Scratch::default, |Scratch { gatherer, floats, bytes, .. }, (job, rows)| {
            let (mut wanted, mut part_start) = (Vec::new(), 0);
            for &matrix in matrices {
                for (index, &row) in rows.iter().enumerate() {
                    wanted.push(matrix.wanted(
                        row as usize,
                        &(0..matrix.columns),
                        (matrix, index * record + part_start),
                    ));
                }
                part_start += row_bytes(matrix);
            }
            bytes.resize(rows.len() * record, 0);
            gatherer.gather(wanted, |&(matrix, start), stored| {
                convert(stored, matrix.stored(), matrix.format, floats, &mut bytes[start..][..row_bytes(matrix)]);
            })?;
            slot.write(job * step * record, bytes).map_err(|error| self.destination.error(error))
        })
    }

    /// Writes the header, and returns the file's size.
    pub(super) fn finish(self, counted_tokens: usize) -> Result<u64> {
        let mut keys = self.original.keys.clone();
        keys.integers(key::NEURON_TYPES, &self.types);
        keys.integer(key::CLUSTER_NEURONS, CLUSTER_NEURONS as u32);
        keys.integer(key::COUNTED_TOKENS, counted_tokens as u32);
        self.writer.finish(keys, key::PADDING).map_err(|error| self.destination.error(error))
    }
}

/// What a thread keeps from job to job.
#[derive(Default)]
struct Scratch {
    gatherer: Gatherer,
    /// Weights as the original holds them, as floats, and as the prepared file holds them.
    stored: Vec<u8>,
    floats: Vec<f32>,
    bytes: Vec<u8>,
}

fn copy(tensor: &Tensor, stored: Format, format: Format, slot: Slot, destination: &Destination) -> Result<()> {
    let weights: usize = tensor.shape.iter().product();
    let step = JOB_BYTES / stored.block_bytes() * stored.block_weights();
    let jobs = weights.div_ceil(step);
    // With nothing to quantise, more threads would only queue for the file.
    let jobs = (0..jobs).into_par_iter().with_min_len(if stored == format { jobs } else { 1 });
    jobs.try_for_each_init(Scratch::default, |scratch, job| {
        let (first, count) = (job * step, step.min(weights - job * step));
        scratch.stored.resize(stored.file_bytes(count), 0);
        tensor.file.read_at(tensor.offset + stored.file_bytes(first), &mut scratch.stored)?;
        scratch.bytes.resize(format.file_bytes(count), 0);
        convert(&scratch.stored, stored, format, &mut scratch.floats, &mut scratch.bytes);
        slot.write(format.file_bytes(first), &scratch.bytes).map_err(|error| destination.error(error))
    })
}

/// Fills `out` with `bytes`, quantised if the formats differ. `floats` is scratch.
fn convert(bytes: &[u8], stored: Format, format: Format, floats: &mut Vec<f32>, out: &mut [u8]) {
    if stored == format {
        return out.copy_from_slice(bytes);
    }
    floats.resize(bytes.len() / stored.block_bytes() * stored.block_weights(), 0.0);
    block::dequantise(stored, bytes, floats);
    block::quantise(format, floats, out);
}
