//! A model's weights in place, ready for batches.

use std::sync::Arc;

use arrayvec::ArrayVec;

use super::backend::{Backend, Pass, Work};
use super::batch::{Batch, BatchLimits, OutputRow, Outputs, Scores, Segment, Sharing};
use super::capture::CaptureRequest;
use super::hardware::Hardware;
use super::inputs::{Inputs, Source, Tables};
use super::load::{OnLoad, load, place};
use super::meter::{Meter, Traffic};
use super::mtp_rows;
use super::ngram_rows::NgramRows;
use super::profile::Profile;
use super::swap::SwapSpace;
use crate::cpu::TreeMask;
use crate::gpu::Gpu;
use crate::kv::Transfer;
use crate::model::{Config, MtpInput, Weights};
use crate::plan::{CacheSizes, Capture, MAX_CHUNK, MAX_SEGMENTS, Options, PAGE_TOKENS, Plan, TOP_K_CAPACITY, plan};
use crate::{Error, Result, cpu};

pub(crate) struct Runner {
    /// `None` once the weights could not be loaded again.
    backend: Option<Box<dyn Backend>>,
    hardware: Hardware,
    plan: Plan,
    config: Config,
    capture: Option<Capture>,
    tables: Tables,
    /// `[token][layer_embeddings_width]`
    layer_rows: Vec<f32>,
    ngram_rows: Option<NgramRows>,
    output_norm: Arc<[f32]>,
    mtp_input: Option<MtpInput>,
    /// Empty unless this is an MTP head.
    mtp_rows: Vec<f32>,
    swap: SwapSpace,
    meter: Meter,
    /// `[token][hidden_size]`
    residual: Vec<f32>,
    /// `[token][streams_width]` of the last batch, if the model has several streams and the plan returns the residual.
    streams: Vec<f32>,
    /// `[token][rotation_pairs]`
    rotations: Vec<[f32; 2]>,
    outputs: Outputs,
}

impl Runner {
    pub(crate) fn load(mut hardware: Hardware, weights: Weights, options: &Options, on_load: OnLoad) -> Result<Self> {
        let (backend, plan) = load(&mut hardware, &weights, options, on_load)?;
        Ok(Self::new(hardware, weights, backend, plan, options.capture))
    }

    /// Loads the drafter that this runner's plan has room for, on the same device and threads.
    pub(crate) fn load_drafter(&mut self) -> Result<Option<Self>> {
        let (Some(drafter), Some(mut plan)) = (&self.plan.guessing.drafter, self.plan.drafter.take()) else {
            return Ok(None);
        };
        let weights = Weights::clone(&drafter.weights);
        let backend =
            match place(&weights, &plan, &self.hardware, None, &|_, _| Ok(())).map_err(|refusal| refusal.error) {
                Err(error @ Error::OutOfMemory(_)) => {
                    self.plan.summary.drop_drafter(format!("{} does not guess ahead, since {error}", drafter.name));
                    return Ok(None);
                }
                outcome => outcome?,
            };
        // The bands would keep the files open.
        plan.layout.slabs.clear();
        Ok(Some(Self::new(self.hardware.clone(), weights, backend, *plan, None)))
    }

    /// Takes over the pages that an earlier runner of the same model had swapped out.
    pub(crate) fn inherit_swap(&mut self, earlier: Self) {
        self.swap = earlier.swap;
        self.swap.shrink_to(self.plan.cache.sizes());
    }

    fn new(
        hardware: Hardware,
        weights: Weights,
        backend: Box<dyn Backend>,
        plan: Plan,
        capture: Option<Capture>,
    ) -> Self {
        let tables = Tables::new(&weights, hardware.pool.threads());
        let Weights { config, ngram_table, output_norm, mtp_input, .. } = weights;
        let logits = vec![0.0; MAX_SEGMENTS * config.vocab_size];
        let top_k = (0..MAX_SEGMENTS).map(|_| Vec::with_capacity(TOP_K_CAPACITY)).collect();
        Self {
            capture,
            tables,
            layer_rows: vec![0.0; (MAX_CHUNK + MAX_SEGMENTS) * config.layer_embeddings_width()],
            ngram_rows: ngram_table.map(NgramRows::new),
            output_norm,
            mtp_input,
            mtp_rows: Vec::new(),
            swap: SwapSpace::default(),
            meter: Meter::new(&plan.layout, hardware.gpu.is_some(), capture == Some(Capture::Energy)),
            residual: vec![0.0; (MAX_CHUNK + MAX_SEGMENTS) * config.hidden_size],
            streams: Vec::new(),
            rotations: vec![[0.0; 2]; (MAX_CHUNK + MAX_SEGMENTS) * config.rotation_pairs()],
            outputs: Outputs { logits, top_k },
            backend: Some(backend),
            hardware,
            plan,
            config,
        }
    }

    /// The plan that `reload` would make, as far as can be told without measuring anything.
    pub(crate) fn plan_under(&self, weights: &Weights, options: &Options) -> Result<Plan> {
        plan(weights, &self.hardware.machine, options)
    }

    /// Frees the weights and the pages, and then loads the model under other `options`. The swap space keeps what pools of
    /// the `expected` sizes can. After an error, nothing runs until a reload succeeds.
    pub(crate) fn reload(&mut self, weights: &Weights, options: &Options, expected: CacheSizes) -> Result<()> {
        self.unload();
        self.swap.shrink_to(expected);
        if let Some(gpu) = &self.hardware.gpu {
            // The driver frees buffers only once the queue is idle.
            gpu.finish()?;
            // The lanes may now have to be measured, which keeps to the budget by itself.
            gpu.limit_vram(usize::MAX);
        }
        let (backend, plan) = load(&mut self.hardware, weights, options, &|_, _| Ok(()))?;
        self.swap.shrink_to(plan.cache.sizes());
        self.meter = Meter::new(&plan.layout, self.gpu().is_some(), self.capture == Some(Capture::Energy));
        (self.backend, self.plan) = (Some(backend), plan);
        Ok(())
    }

    /// Frees the model, and keeps the device open with its compiled kernels.
    pub(crate) fn into_hardware(mut self) -> Hardware {
        self.unload();
        self.hardware
    }

    /// Frees the weights and the pages, and keeps the swap space.
    pub(crate) fn unload(&mut self) {
        self.backend = None;
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.plan
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.hardware.gpu.as_deref()
    }

    /// The scores of one of the last outputs.
    pub(crate) fn scores(&self, output: usize) -> Scores<'_> {
        let (Outputs { logits, top_k }, vocab_size) = (&self.outputs, self.config.vocab_size);
        Scores { logits: &logits[output * vocab_size..][..vocab_size], top_k: &top_k[output] }
    }

    /// Reads back all the logits of one of the last outputs, if only the highest were.
    pub(crate) fn need_all_logits(&mut self, output: usize) -> Result<()> {
        if self.outputs.top_k[output].is_empty() {
            return Ok(());
        }
        self.hardware.catching_errors(|| loaded(&mut self.backend)?.read_logits(output, &mut self.outputs))
    }

    /// Appends what the output head would multiply for a row of the last batch. The plan must return the residual stream.
    pub(crate) fn append_output(&self, row: usize, out: &mut Vec<f32>) {
        let (start, width, norm) = (out.len(), self.config.hidden_size, self.config.output_norm);
        out.extend(&self.residual[row * width..][..width]);
        // Several streams are normalised as they are merged.
        if self.config.streams.is_none() {
            cpu::normalise(&mut out[start..], norm.kind, &self.output_norm, norm.epsilon);
        }
    }

    /// Appends what an MTP head reads of a row of the last batch: its output, or any several streams before they are merged.
    pub(crate) fn append_hidden(&self, row: usize, out: &mut Vec<f32>) {
        let width = self.config.streams_width();
        match self.config.streams {
            Some(_) => out.extend(&self.streams[row * width..][..width]),
            None => self.append_output(row, out),
        }
    }

    pub(crate) fn limits(&self) -> BatchLimits {
        let unloaded = BatchLimits { segments: 1, sharing: Sharing::Nothing, tentative_rows: 0 };
        self.backend.as_ref().map_or(unloaded, |backend| backend.limits())
    }

    pub(crate) fn transfer(&mut self, transfer: Transfer) -> Result<()> {
        let backend = loaded(&mut self.backend)?;
        self.hardware.catching_errors(|| self.swap.carry_out(transfer, backend, &self.hardware.pool))
    }

    /// Replaces `bytes` with a page's keys and values, in the back end's own form.
    pub(crate) fn read_page(&mut self, pool: usize, page: u32, bytes: &mut Vec<u8>) -> Result<()> {
        self.hardware.catching_errors(|| loaded(&mut self.backend)?.read_page(pool, page, bytes, &self.hardware.pool))
    }

    pub(crate) fn write_page(&mut self, pool: usize, page: u32, bytes: &[u8]) -> Result<()> {
        self.hardware.catching_errors(|| loaded(&mut self.backend)?.write_page(pool, page, bytes, &self.hardware.pool))
    }

    pub(crate) fn run(&mut self, batch: Batch, mut capture: Option<&mut CaptureRequest>) -> Result<()> {
        for segment in batch.segments {
            self.check_pages(segment);
            let source =
                Source { rows: batch.rows, segment, given: capture.as_ref().and_then(|capture| capture.inputs) };
            let Self { residual, layer_rows, rotations, .. } = self;
            self.tables.make_inputs(
                &self.config,
                &self.hardware.pool,
                &source,
                Inputs { residual, layer_rows, rotations },
            )?;
        }
        if let Some(input) = &self.mtp_input {
            mtp_rows::make(&self.config, input, &self.residual, batch.hidden, &mut self.mtp_rows);
        }
        // A back end traces the stream after attention, and the predictor of a parallel layer reads it before.
        let is_parallel = self.capture == Some(Capture::Layer) && self.config.layers[0].parallel;
        let layer_input = is_parallel.then(|| self.residual[..batch.rows.len() * self.config.hidden_size].to_vec());
        self.pass(Work::Forward, batch, capture.as_deref_mut())?;
        if let Some((capture, input)) = capture.zip(layer_input) {
            let traced = &mut capture.trace.predictor_inputs;
            traced.truncate(traced.len() - input.len());
            traced.extend(input);
        }
        self.check_finite(batch.outputs)
    }

    /// Replaces the last batch's outputs with those of others of its rows.
    pub(crate) fn score(&mut self, outputs: &[OutputRow]) -> Result<()> {
        self.pass(Work::Head, Batch::of_outputs(outputs), None)?;
        self.check_finite(outputs)
    }

    /// Multiplies `rows` that are already normalised by the output head. There is an output for each, and the last batch's rows
    /// are forgotten.
    pub(crate) fn score_given(&mut self, rows: &[f32]) -> Result<()> {
        let outputs = (0..rows.len() / self.config.hidden_size).map(|row| OutputRow { row, top_k_suffices: true });
        let outputs: ArrayVec<_, MAX_SEGMENTS> = outputs.collect();
        self.residual[..rows.len()].copy_from_slice(rows);
        self.pass(Work::HeadOfGiven, Batch::of_outputs(&outputs), None)?;
        self.check_finite(&outputs)
    }

    /// Follows a tentative batch, and is given it again with an output for each segment: the last row of the path to keep.
    /// Each sequence's cache and state are then as if only that path had run.
    pub(crate) fn commit(&mut self, batch: Batch) -> Result<()> {
        let is_in_place = batch.outputs.iter().all(|output| batch.rows[output.row].mask == TreeMask::NONE);
        if is_in_place && !self.config.is_recurrent() { Ok(()) } else { self.pass(Work::Commit, batch, None) }
    }

    fn pass(&mut self, work: Work, batch: Batch, capture: Option<&mut CaptureRequest>) -> Result<()> {
        let Batch { rows, segments, outputs, is_tentative, .. } = batch;
        let residual_rows = outputs.iter().map(|output| output.row + 1).fold(rows.len(), usize::max);
        for top_k in &mut self.outputs.top_k {
            top_k.clear();
        }
        let table_rows = match &mut self.ngram_rows {
            Some(ngram_rows) if work == Work::Forward => ngram_rows.read(batch, &self.hardware.pool)?,
            _ => &self.layer_rows[..rows.len() * self.config.layer_embeddings_width()],
        };
        let mut streams: &mut [f32] = &mut [];
        if work == Work::Forward && self.config.streams.is_some() && self.plan.guessing.returns_residual() {
            self.streams.resize(rows.len() * self.config.streams_width(), 0.0);
            streams = &mut self.streams;
        }
        let pass = Pass {
            work,
            plan: &self.plan,
            pool: &self.hardware.pool,
            rows,
            segments,
            output_rows: outputs,
            is_tentative,
            choices: capture.as_ref().and_then(|capture| capture.choices).unwrap_or(&self.plan.layout.choices),
            residual: &mut self.residual[..residual_rows * self.config.hidden_size],
            streams,
            mtp_input: &self.mtp_rows,
            table_rows,
            rotations: &self.rotations[..rows.len() * self.config.rotation_pairs()],
            trace: capture.map(|capture| &mut *capture.trace),
            outputs: &mut self.outputs,
            meter: &mut self.meter,
        };
        self.hardware.catching_errors(|| loaded(&mut self.backend)?.run(pass))
    }

    fn check_finite(&self, outputs: &[OutputRow]) -> Result<()> {
        let is_finite = |output| {
            let Scores { logits, top_k } = self.scores(output);
            // Not `all`, whose early exit keeps it from being vectorised.
            !top_k.is_empty() || logits.iter().fold(true, |finite, logit| finite & logit.is_finite())
        };
        if (0..outputs.len()).all(is_finite) { Ok(()) } else { Err(Error::NotFinite) }
    }

    /// Shaders run without bounds checks, so a wrong page must not reach one.
    fn check_pages(&self, segment: &Segment) {
        let needed = (segment.position + segment.rows.len()).div_ceil(PAGE_TOKENS);
        for (table, pool) in segment.page_tables.iter().zip(&self.plan.cache.pools).filter(|(_, pool)| pool.pages > 0) {
            assert!(table[..needed].iter().all(|&page| (page as usize) < pool.pages), "a page lies outside its pool");
        }
        let states = self.plan.cache.states.pages;
        assert!(segment.state.map_or(states == 0, |page| (page as usize) < states), "a state lies outside its pool");
    }

    /// What decoding has read since the last call.
    pub(crate) fn take_traffic(&mut self) -> Traffic {
        self.meter.take()
    }

    /// Fails if the device is lost.
    pub(crate) fn check_device(&mut self) -> Result<()> {
        loaded(&mut self.backend)?;
        self.hardware.catching_errors(|| self.gpu().map_or(Ok(()), Gpu::ping))
    }

    pub(crate) fn vram_peak_bytes(&self) -> u64 {
        self.gpu().map_or(0, |gpu| gpu.vram_peak_bytes(self.plan.summary.pinned_bytes as usize) as u64)
    }

    /// On the CPU back end, the bytes a second that its threads reach in a plain read of the weights.
    pub(crate) fn read_bandwidth(&self) -> Option<f64> {
        if self.gpu().is_some() {
            return None;
        }
        let largest = self.backend.as_ref()?.store().host_slabs().max_by_key(|slab| slab.len())?;
        Some(cpu::read_bandwidth(&self.hardware.pool, largest))
    }

    /// Times what follows, which slows it a little, until `take_profile`.
    pub(crate) fn start_profile(&mut self) -> Result<()> {
        loaded(&mut self.backend)?.start_profile()
    }

    pub(crate) fn take_profile(&mut self) -> Profile {
        self.backend.as_mut().map(|backend| backend.take_profile()).unwrap_or_default()
    }
}

fn loaded(backend: &mut Option<Box<dyn Backend>>) -> Result<&mut (dyn Backend + 'static)> {
    backend
        .as_deref_mut()
        .ok_or_else(|| Error::Device("the model could not be loaded again for a longer context".into()))
}
