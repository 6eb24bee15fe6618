//! From a model's name to a loaded [`Model`].

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::draft_choice::{Draft, DraftRequest};
use super::files::ModelFiles;
use super::info::ModelInfo;
use super::model::Model;
use super::placement::Plan;
use super::preview;
use super::progress::{OnProgress, Progress, on_load};
use super::step::Engine;
use crate::gpu::BorrowedDevice;
use crate::model::{CacheType, Quantisation, Weights};
use crate::plan::{Lane, Options};
use crate::runner::{Hardware, plan_only};
use crate::text::ChatTemplate;
use crate::{Cancel, Result};

/// Says how to load a model. [`Model::builder`] makes one.
#[derive(Clone)]
#[must_use = "nothing is loaded until `load` is called"]
pub struct ModelBuilder {
    name: PathBuf,
    options: Options,
    on_progress: OnProgress,
    cancel: Cancel,
    borrowed: Option<BorrowedDevice>,
    template: Option<String>,
    quantisation: Quantisation,
    draft: Draft,
    draft_rows: Option<usize>,
}

impl Model {
    /// Starts to describe a model to load.
    ///
    /// `name` is a GGUF file, a Hugging Face folder, `org/repo` or `org/repo:quant` on the hub, a short name such as
    /// `smollm2-360m`, or the name of a model that Ollama has. Only the hub's names and short names touch the network, and
    /// not once their files are on this machine.
    pub fn builder(name: impl AsRef<Path>) -> ModelBuilder {
        ModelBuilder::new(name.as_ref())
    }
}

impl ModelBuilder {
    fn new(name: &Path) -> Self {
        Self {
            name: name.to_owned(),
            options: Options::default(),
            on_progress: Arc::new(|_| {}),
            cancel: Cancel::new(),
            borrowed: None,
            template: None,
            quantisation: Quantisation::default(),
            draft: Draft::default(),
            draft_rows: None,
        }
    }

    /// Chooses the device: `"auto"`, `"cpu"`, an adapter's index, or part of its name.
    ///
    /// The default is `"auto"`: the card with most free VRAM, or else the faster of an integrated GPU and the CPU.
    pub fn device(mut self, device: &str) -> Self {
        let Ok(device) = device.parse();
        self.options.device = device;
        self.borrowed = None;
        self
    }

    /// Runs on a device that the application has opened from `adapter`, in place of one of the model's own.
    ///
    /// Open it with the adapter's limits and, for speed, with `Features::SUBGROUP` if the adapter has that. Its error
    /// and loss callbacks are left alone. Cold weights cannot take the direct lane, so a model that does not fit in
    /// VRAM may be slower than on a device of its own.
    pub fn wgpu_device(mut self, adapter: &wgpu::Adapter, device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        self.borrowed = Some(BorrowedDevice::new(adapter.clone(), device.clone(), queue.clone()));
        self
    }

    /// Limits the GPU memory that the model and its cache take. Weights that do not fit stay in RAM.
    ///
    /// The default is what is free, less a margin.
    pub fn vram_budget(mut self, bytes: u64) -> Self {
        self.options.vram_budget = Some(bytes);
        self
    }

    /// Limits the RAM that cold weights take, or with no GPU all weights and the cache. Conversations that the cache has
    /// no room for wait in what is left.
    ///
    /// The default is what is available, less a margin.
    pub fn ram_budget(mut self, bytes: u64) -> Self {
        self.options.ram_budget = Some(bytes);
        self
    }

    /// Forces the share of feed-forward bytes that are hot, from 0 to 1. The default is all that fit in VRAM.
    pub fn hot_ratio(mut self, share: f64) -> Self {
        self.options.hot_ratio = Some(share);
        self
    }

    /// Sets how many threads compute on the CPU. The default is one for each physical core, but efficiency cores count
    /// only where there are at least two for each performance core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.options.threads = Some(threads);
        self
    }

    /// Replaces the model's chat template with this Jinja source.
    pub fn chat_template(mut self, source: impl Into<String>) -> Self {
        self.template = Some(source.into());
        self
    }

    /// Sets how many tokens a prompt and its reply may have together.
    ///
    /// The default is 4,096, or the model's limit if that is less.
    pub fn context(mut self, tokens: usize) -> Self {
        self.options.context = Some(tokens);
        self
    }

    /// Skips no neuron that could matter.
    ///
    /// By default a PowerInfer or prepared model skips some, which is quicker and changes the output slightly.
    pub fn exact(mut self, exact: bool) -> Self {
        self.options.exact = exact;
        self
    }

    /// Sets how sure a predictor must be to run a neuron, from 0 to 1. Lower runs more. The default is the model's own.
    pub fn threshold(mut self, threshold: f32) -> Self {
        self.options.threshold = Some(threshold);
        self
    }

    /// Lowers that threshold around digits, punctuation and code.
    pub fn adaptive_threshold(mut self, adapts: bool) -> Self {
        self.options.adaptive_threshold = adapts;
        self
    }

    /// Sets the share of an exact run's cold bytes that each token of a prepared SwiGLU model reads.
    ///
    /// The default is the least that adds a KL divergence under 0.05.
    pub fn fetch(mut self, share: f64) -> Self {
        self.options.fetch = Some(share);
        self
    }

    /// Chooses the lanes that run cold weights. By default they are chosen by measurement.
    pub fn lanes(mut self, lanes: &[Lane]) -> Self {
        self.options.lanes = Some(lanes.to_vec());
        self
    }

    /// Sets how the KV cache is stored. [`CacheType::Q8_0`] takes little more than half the memory of the default.
    pub fn cache_type(mut self, cache_type: CacheType) -> Self {
        self.options.cache_type = cache_type;
        self
    }

    /// Sets how safetensors weights are quantised as they load. The default is [`Quantisation::Q8_0`].
    pub fn quantisation(mut self, quantisation: Quantisation) -> Self {
        self.quantisation = quantisation;
        self
    }

    /// Chooses what guesses ahead. The default is [`Draft::Auto`]. A drafter shares the device, the threads and the budgets.
    pub fn draft(mut self, draft: Draft) -> Self {
        self.draft = draft;
        self
    }

    /// Fixes the rows of a pass that verifies guesses, from 1 to 128, with the last known token. By default they follow from
    /// what a pass costs and from how the reply's guesses have fared.
    pub fn draft_rows(mut self, rows: usize) -> Self {
        self.draft_rows = Some(rows);
        self
    }

    /// Reports on the download, the load and, for as long as the model lives, each prompt.
    ///
    /// `report` may be called from any thread, and from several at once.
    pub fn on_progress(mut self, report: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        self.on_progress = Arc::new(report);
        self
    }

    /// Lets another thread stop the download and the load. A download that was stopped resumes the next time.
    pub fn cancel(mut self, cancel: Cancel) -> Self {
        self.cancel = cancel;
        self
    }

    /// Says what [`load`](Self::load) would put where, and loads no weights. Of a model on the hub it reads only the
    /// headers, unless that is a prepared file.
    pub fn plan(&self) -> Result<Plan> {
        self.cancel.check()?;
        let weights = preview::shapes(&self.name, self.quantisation, &self.on_progress, &self.cancel)?;
        let borrowed = self.borrowed.as_ref().map(BorrowedDevice::afresh);
        let options =
            Options { guessing: self.draft_request().for_plan(&self.name, &weights)?, ..self.options.clone() };
        let plan = |hardware| plan_only(hardware, &weights, &options);
        Ok(Plan::new(&on_hardware(borrowed.as_ref(), &weights, &options, plan)?))
    }

    /// Says what the model is. Of a model on the hub it reads only the headers and the tokenizer.
    pub fn info(&self) -> Result<ModelInfo> {
        self.cancel.check()?;
        Ok(preview::info(&self.name, &self.cancel)?.0)
    }

    /// Finds the model, downloads it if it is on the hub and not yet cached, and loads it.
    pub fn load(self) -> Result<Model> {
        let request = self.draft_request();
        let files = ModelFiles::named(&self.name, &request.fetch(&self.name)?, self.quantisation)?;
        let options = Options { guessing: request.for_load(&self.name, &files)?, ..self.options.clone() };
        let ModelFiles { weights, mut text, .. } = files;
        if let Some(source) = &self.template {
            text.template = Some(ChatTemplate::new(source, &text.tokenizer)?);
        }
        let borrowed = self.borrowed.as_ref().map(BorrowedDevice::afresh);
        let engine = on_hardware(borrowed.as_ref(), &weights, &options, |hardware| {
            Engine::load_on(hardware, weights.clone(), &options, &on_load(&self.on_progress, &self.cancel))
        })?;
        // Kernels are compiled after the last report.
        self.cancel.check()?;
        for note in &engine.summary().notes {
            log::info!("{note}");
        }
        Model::new(engine, None, &weights, text, self.on_progress)
    }

    fn draft_request(&self) -> DraftRequest {
        let Self { draft, draft_rows: rows, quantisation, on_progress, cancel, .. } = self.clone();
        DraftRequest { draft, rows, quantisation, on_progress, cancel }
    }
}

fn on_hardware<T>(
    borrowed: Option<&BorrowedDevice>,
    weights: &Weights,
    options: &Options,
    work: impl FnOnce(Hardware) -> Result<T>,
) -> Result<T> {
    match borrowed {
        Some(device) => device.catching_errors(|| work(Hardware::borrow(device, weights, options)?)),
        None => work(Hardware::open(weights, options)?),
    }
}

impl fmt::Debug for ModelBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("ModelBuilder");
        fields.field("name", &self.name).field("options", &self.options).finish_non_exhaustive()
    }
}
