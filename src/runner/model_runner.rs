//! A model's weights in place, ready for batches.

use super::backend::{Backend, Pass};
use super::batch::{Batch, BatchLimits, Outputs, Row, Scores, Segment, Sharing};
use super::capture::CaptureRequest;
use super::embedding::Embedding;
use super::hardware::Hardware;
use super::load::{OnLoad, load};
use super::meter::{Meter, Traffic};
use super::ngram_rows::NgramRows;
use super::profile::Profile;
use super::swap::SwapSpace;
use crate::gpu::Gpu;
use crate::kv::Transfer;
use crate::model::{Config, Weights};
use crate::plan::{CacheSizes, Capture, MAX_CHUNK, MAX_SEGMENTS, Options, PAGE_TOKENS, Plan, TOP_K_CAPACITY, plan};
use crate::{Error, Result, cpu};

pub(crate) struct Runner {
    /// `None` once the weights could not be loaded again.
    backend: Option<Box<dyn Backend>>,
    /// Its GPU has gone to the back end.
    hardware: Hardware,
    plan: Plan,
    config: Config,
    capture: Option<Capture>,
    embedding: Embedding,
    ngram_rows: Option<NgramRows>,
    swap: SwapSpace,
    meter: Meter,
    /// `[token][hidden_size]`
    residual: Vec<f32>,
    /// `[token][head_size / 2]`
    rotations: Vec<[f32; 2]>,
    outputs: Outputs,
}

impl Runner {
    pub(crate) fn load(mut hardware: Hardware, weights: Weights, options: &Options, on_load: OnLoad) -> Result<Self> {
        let (backend, plan) = load(&mut hardware, &weights, options, on_load)?;
        let Weights { config, embedding, positions, ngram_table, .. } = weights;
        let logits = vec![0.0; MAX_SEGMENTS * config.vocab_size];
        let top_k = (0..MAX_SEGMENTS).map(|_| Vec::with_capacity(TOP_K_CAPACITY)).collect();
        Ok(Self {
            capture: options.capture,
            embedding: Embedding::new(embedding, positions),
            ngram_rows: ngram_table.map(NgramRows::new),
            swap: SwapSpace::default(),
            meter: Meter::new(&plan.layout, backend.gpu().is_some(), options.capture == Some(Capture::Energy)),
            residual: vec![0.0; (MAX_CHUNK + MAX_SEGMENTS) * config.hidden_size],
            rotations: vec![[0.0; 2]; (MAX_CHUNK + MAX_SEGMENTS) * config.rope.frequencies.len()],
            outputs: Outputs { logits, top_k },
            backend: Some(backend),
            hardware,
            plan,
            config,
        })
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
        self.meter = Meter::new(&plan.layout, backend.gpu().is_some(), self.capture == Some(Capture::Energy));
        (self.backend, self.plan) = (Some(backend), plan);
        Ok(())
    }

    /// Frees the model, and keeps the device open with its compiled kernels.
    pub(crate) fn into_hardware(mut self) -> Hardware {
        self.unload();
        self.hardware
    }

    fn unload(&mut self) {
        if let Some(backend) = self.backend.take() {
            self.hardware.gpu = backend.into_gpu();
        }
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.plan
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.backend.as_ref()?.gpu()
    }

    /// The scores of a segment of the last batch.
    pub(crate) fn scores(&self, segment: usize) -> Scores<'_> {
        let (Outputs { logits, top_k }, vocab_size) = (&self.outputs, self.config.vocab_size);
        Scores { logits: &logits[segment * vocab_size..][..vocab_size], top_k: &top_k[segment] }
    }

    /// Reads back all the logits of a segment of the last batch, if only the highest were.
    pub(crate) fn need_all_logits(&mut self, segment: usize) -> Result<()> {
        if self.outputs.top_k[segment].is_empty() {
            return Ok(());
        }
        self.hardware.catching_errors(|| loaded(&mut self.backend)?.read_logits(segment, &mut self.outputs))
    }

    pub(crate) fn limits(&self) -> BatchLimits {
        self.backend.as_ref().map_or(BatchLimits { segments: 1, sharing: Sharing::Nothing }, |backend| backend.limits())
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
        let Batch { rows, segments } = batch;
        for segment in segments {
            self.check_pages(segment);
            self.make_inputs(rows, segment, capture.as_ref().and_then(|capture| capture.inputs))?;
        }
        let ngram_rows = match &mut self.ngram_rows {
            Some(ngram_rows) => ngram_rows.read(batch, &self.hardware.pool)?,
            None => &[],
        };
        let residual = &mut self.residual[..rows.len() * self.config.hidden_size];
        let rotations = &self.rotations[..rows.len() * self.config.rope.frequencies.len()];
        // A back end traces the stream after attention, and the predictor of a parallel layer reads it before.
        let is_parallel = self.capture == Some(Capture::Layer) && self.config.layers[0].parallel;
        let layer_input = is_parallel.then(|| residual.to_vec());

        for top_k in &mut self.outputs.top_k {
            top_k.clear();
        }
        let pass = Pass {
            plan: &self.plan,
            pool: &self.hardware.pool,
            rows,
            segments,
            choices: capture.as_ref().and_then(|capture| capture.choices).unwrap_or(&self.plan.layout.choices),
            residual,
            rotations,
            ngram_rows,
            trace: capture.as_mut().map(|capture| &mut *capture.trace),
            outputs: &mut self.outputs,
            meter: &mut self.meter,
        };
        self.hardware.catching_errors(|| loaded(&mut self.backend)?.run(pass))?;

        if let Some((capture, input)) = capture.zip(layer_input) {
            let traced = &mut capture.trace.predictor_inputs;
            traced.truncate(traced.len() - input.len());
            traced.extend(input);
        }
        let is_finite = |segment| {
            let Scores { logits, top_k } = self.scores(segment);
            // Not `all`, whose early exit keeps it from being vectorised.
            !top_k.is_empty() || logits.iter().fold(true, |finite, logit| finite & logit.is_finite())
        };
        if (0..segments.len()).all(is_finite) { Ok(()) } else { Err(Error::NotFinite) }
    }

    /// Fills a segment's part of the residual stream and of the rotations. `given` stand in for the embeddings.
    fn make_inputs(&mut self, rows: &[Row], segment: &Segment, given: Option<&[f32]>) -> Result<()> {
        let (width, pairs) = (self.config.hidden_size, self.config.rope.frequencies.len());
        for (position, row) in (segment.position..).zip(segment.rows.clone()) {
            let out = &mut self.residual[row * width..][..width];
            match given {
                Some(given) => out.copy_from_slice(&given[position * width..][..width]),
                None => self.embedding.embed(rows[row].token, position, out)?,
            }
            self.config.rope.rotations(position, &mut self.rotations[row * pairs..][..pairs]);
        }
        Ok(())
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
