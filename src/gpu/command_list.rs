//! Commands with their pipelines and bind groups made, ready to be encoded again and again.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;

use super::barriers::{Uses, pass_lengths};
use super::codebooks::CODEBOOK;
use super::counter::{CountingEncoder, Receipt};
use super::extent::Height;
use super::memory::copy;
use super::pipelines::Pipeline;
use super::shader::PARAMS;
use super::{Amount, Binding, Call, Command, Encoded, Extent, Gpu, Timer};
use crate::Result;
use crate::plan::ALIGNMENT;

/// The commands of one submission.
pub(crate) struct CommandList(Vec<Step>);

enum Step {
    Pass(Vec<Dispatch>),
    Copy { from: Binding, to: Binding, amount: Amount },
    Clear(Binding),
    ReportCount,
}

struct Dispatch {
    pipeline: Arc<Pipeline>,
    group: wgpu::BindGroup,
    grid: (usize, Height),
    depth: usize,
    runs_beside_next: bool,
    label: &'static str,
    weight_bytes: usize,
}

impl Gpu {
    /// Makes a [`CommandList`] of each of the `lists`, and adds to `parameters` what their calls need.
    pub(crate) fn link(&self, lists: Vec<Vec<Command>>, parameters: &mut Parameters) -> Result<Vec<CommandList>> {
        let variants = lists.iter().flatten().filter_map(|command| match command {
            Command::Call(call) => Some(&call.variant),
            _ => None,
        });
        let mut pipelines = self.pipelines.get(&self.device, &variants.collect::<Vec<_>>()).into_iter();
        self.check()?;

        let mut linker = Linker { gpu: self, parameters };
        let mut command_lists = Vec::new();
        for commands in lists {
            let (mut steps, mut dispatches) = (Vec::new(), Vec::new());
            for command in commands {
                let step = match command {
                    Command::Copy { from, to, amount } => Step::Copy { from, to, amount },
                    Command::Clear(binding) => Step::Clear(binding),
                    Command::ReportCount => Step::ReportCount,
                    Command::Call(mut call) => {
                        if let Some(codebook) = call.codebook {
                            call = call.bind(CODEBOOK, &self.codebook(codebook)?);
                        }
                        dispatches.push(linker.bind(&call, pipelines.next().expect("each call has a pipeline")));
                        continue;
                    }
                };
                steps.extend(into_passes(std::mem::take(&mut dispatches)));
                steps.push(step);
            }
            steps.extend(into_passes(dispatches));
            command_lists.push(CommandList(steps));
        }
        self.write(&parameters.buffer, bytemuck::cast_slice(&parameters.words))?;
        self.check()?;
        Ok(command_lists)
    }
}

/// Cuts a run of dispatches into compute passes, so that no barrier comes between those that should run at once.
fn into_passes(mut dispatches: Vec<(Dispatch, Uses)>) -> Vec<Step> {
    let groups = dispatches.chunk_by(|(first, _), _| first.runs_beside_next);
    let lengths = pass_lengths(groups.map(|together| together.iter().map(|(_, uses)| uses).collect()));
    let pass = |length| Step::Pass(dispatches.drain(..length).map(|(dispatch, _)| dispatch).collect());
    lengths.into_iter().map(pass).collect()
}

/// A buffer with the parameters of some calls.
pub(crate) struct Parameters {
    buffer: Binding,
    /// The byte offset of each distinct set of values. Layers and programs mostly have the same, and share them.
    offsets: HashMap<Vec<u32>, usize>,
    words: Vec<u32>,
}

impl Parameters {
    pub(crate) fn new(buffer: Binding) -> Self {
        Self { buffer, offsets: HashMap::new(), words: Vec::new() }
    }

    fn place(&mut self, values: Vec<u32>) -> Binding {
        let offset = *self.offsets.entry(values).or_insert_with_key(|values| {
            let start = self.words.len();
            self.words.extend(values);
            self.words.resize(start + ALIGNMENT / 4, 0);
            4 * start
        });
        self.buffer.slice(offset, ALIGNMENT)
    }
}

struct Linker<'a> {
    gpu: &'a Gpu,
    parameters: &'a mut Parameters,
}

impl Linker<'_> {
    fn bind(&mut self, call: &Call, pipeline: Arc<Pipeline>) -> (Dispatch, Uses) {
        let missing = |name| -> ! { panic!("{} was given no `{name}`", call.variant.kernel) };
        let values =
            pipeline.source.params.iter().map(|&(name, _)| *call.params.get(name).unwrap_or_else(|| missing(name)));
        let parameters = self.parameters.place(values.collect());
        let mut uses = Uses::new();
        let entries = pipeline.source.buffers.iter().zip(0..).map(|(&(name, access), binding)| {
            let range =
                if name == PARAMS { &parameters } else { call.bindings.get(name).unwrap_or_else(|| missing(name)) };
            uses.push((range.buffer.clone(), access));
            let (offset, size) = (range.offset as u64, NonZero::new(range.bytes as u64));
            let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer: &range.buffer, offset, size });
            wgpu::BindGroupEntry { binding, resource }
        });
        let entries = &entries.collect::<Vec<_>>();
        let descriptor = wgpu::BindGroupDescriptor { label: Some(call.label), layout: &pipeline.layout, entries };
        let Call { grid, depth, runs_beside_next, label, weight_bytes, .. } = *call;
        let group = self.gpu.device.create_bind_group(&descriptor);
        (Dispatch { group, pipeline, grid, depth, runs_beside_next, label, weight_bytes }, uses)
    }
}

impl CommandList {
    /// Encodes the commands for a batch. With a `timer`, each call gets its own pass between timestamps.
    pub(crate) fn encode(&self, gpu: &Gpu, extent: &Extent, mut timer: Option<&mut Timer>) -> Encoded {
        let mut encoder = gpu.encoder();
        let is_pass = |step: &Step| matches!(step, Step::Pass(_));
        let last_pass = self.0.iter().rposition(is_pass);
        if last_pass.is_none() {
            encoder.collect_receipts();
        }
        for (index, step) in self.0.iter().enumerate() {
            let starts_copies = !is_pass(step) && (index == 0 || is_pass(&self.0[index - 1]));
            if starts_copies {
                let precedes_pass = last_pass.is_some_and(|last| index < last);
                encoder.sign(if precedes_pass { Receipt::BeforePass } else { Receipt::AfterLastPass });
            }
            match (step, &mut timer) {
                (Step::Pass(dispatches), None) => encode_pass(&mut encoder, dispatches, extent, None),
                (Step::Pass(dispatches), Some(timer)) => {
                    for together in dispatches.chunk_by(|first, _| first.runs_beside_next) {
                        let last = &together[together.len() - 1];
                        let timestamps = timer.timestamps(gpu, last.label, last.weight_bytes);
                        encode_pass(&mut encoder, together, extent, Some(timestamps));
                    }
                }
                (Step::Copy { from, to, amount }, _) => match amount.of(extent, from.bytes) {
                    0 => {}
                    bytes => copy(&mut encoder.raw, from, to, bytes),
                },
                (Step::Clear(range), _) => {
                    encoder.raw.clear_buffer(&range.buffer, range.offset as u64, Some(range.bytes as u64));
                }
                (Step::ReportCount, _) => encoder.report(),
            }
        }
        encoder.finish()
    }
}

fn encode_pass(
    encoder: &mut CountingEncoder,
    dispatches: &[Dispatch],
    extent: &Extent,
    timestamp_writes: Option<wgpu::ComputePassTimestampWrites>,
) {
    encoder.pass(timestamp_writes, |pass| {
        for Dispatch { pipeline, group, grid: (width, height), depth, .. } in dispatches {
            pass.set_pipeline(&pipeline.compute);
            pass.set_bind_group(0, group, &[]);
            pass.dispatch_workgroups(*width as u32, height.of(extent) as u32, *depth as u32);
        }
    });
}
