//! Brings the host the activations that a capture asks for.

use std::ops::Range;

use bytemuck::cast_slice;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::Result;
use crate::gpu::{Gpu, MappedBuffer};
use crate::model::Config;
use crate::plan::{PITCH, Plan, Units};
use crate::runner::capture::Trace;

/// What is copied, each with a row for each token.
#[derive(Clone, PartialEq)]
pub(super) enum Tapped {
    /// The residual stream before the feed-forward block.
    PredictorInput,
    Input,
    /// What an input in f16 is to be multiplied by.
    InputScale,
    /// The activations of a run of neurons.
    Activations(Range<usize>),
    /// The residual stream after the last layer.
    Output,
}

impl Tapped {
    pub(super) fn activations(run: &Units) -> Self {
        Self::Activations(run.first_neuron..run.first_neuron + run.neurons())
    }
}

pub(super) struct Tap {
    /// Each part with its buffer and the bytes of its rows. They lie in RAM, so the plan does not count them.
    parts: Vec<(Tapped, MappedBuffer, usize)>,
    /// Whether inputs are in f16.
    halves: bool,
    hidden_size: usize,
    /// 0 if no activations are copied.
    ffn_size: usize,
}

impl Tap {
    /// `runs` are the neurons that are computed at once. With none, only the last layer's output is copied.
    pub(super) fn new(gpu: &Gpu, plan: &Plan, config: &Config, runs: Option<Vec<Units>>) -> Result<Self> {
        let (hidden_size, halves) = (config.hidden_size, gpu.tuning.has_half_inputs());
        let input_bytes = hidden_size.next_multiple_of(PITCH) * if halves { 2 } else { 4 };
        let ffn_size = runs.iter().flatten().map(Units::neurons).sum();
        let mut parts = vec![(Tapped::Output, 4 * hidden_size)];
        if let Some(runs) = runs {
            parts.extend([(Tapped::PredictorInput, 4 * hidden_size), (Tapped::Input, input_bytes)]);
            parts.extend(halves.then_some((Tapped::InputScale, 4)));
            parts.extend(runs.iter().map(|run| (Tapped::activations(run), 4 * run.neurons().next_multiple_of(PITCH))));
        }
        let with_buffer = |(part, bytes)| Ok((part, MappedBuffer::for_download(gpu, plan.pace.chunk * bytes)?, bytes));
        Ok(Self { parts: parts.into_iter().map(with_buffer).collect::<Result<_>>()?, halves, hidden_size, ffn_size })
    }

    /// Where a part goes, and the bytes of its rows, if it is copied.
    pub(super) fn part(&self, wanted: &Tapped) -> Option<(&MappedBuffer, usize)> {
        self.parts.iter().find(|(part, ..)| part == wanted).map(|(_, buffer, bytes)| (buffer, *bytes))
    }

    /// Adds the last pass, of so many `tokens`, to `trace`.
    pub(super) fn read(&self, gpu: &Gpu, tokens: usize, trace: &mut Trace) -> Result<()> {
        let (done, width) = (gpu.submit([])?, self.hidden_size);
        let inputs = grow(&mut trace.inputs, if self.ffn_size > 0 { tokens * width } else { 0 });
        let activations = grow(&mut trace.activations, tokens * self.ffn_size);
        for (part, buffer, bytes) in &self.parts {
            buffer.claim(done.clone());
            buffer.read(gpu, |all| {
                for (token, row) in all.chunks(*bytes).take(tokens).enumerate() {
                    let input = token * width..(token + 1) * width;
                    match part {
                        Tapped::Output => trace.outputs.extend_from_slice(cast_slice(row)),
                        Tapped::PredictorInput => trace.predictor_inputs.extend_from_slice(cast_slice(row)),
                        Tapped::Input if self.halves => {
                            cast_slice::<_, f16>(row)[..width].convert_to_f32_slice(&mut inputs[input])
                        }
                        Tapped::Input => inputs[input].copy_from_slice(&cast_slice(row)[..width]),
                        Tapped::InputScale => {
                            let scale = cast_slice::<_, f32>(row)[0];
                            for value in &mut inputs[input] {
                                *value *= scale;
                            }
                        }
                        Tapped::Activations(run) => {
                            activations[token * self.ffn_size..][run.clone()]
                                .copy_from_slice(&cast_slice(row)[..run.len()]);
                        }
                    }
                }
            })?;
        }
        Ok(())
    }
}

fn grow(values: &mut Vec<f32>, more: usize) -> &mut [f32] {
    let start = values.len();
    values.resize(start + more, 0.0);
    &mut values[start..]
}
