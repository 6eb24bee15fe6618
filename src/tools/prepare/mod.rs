//! Profiles a model a layer at a time, fits what picks its neurons, and writes a prepared file.

mod calibration;
mod classifier;
mod clusters;
mod down;
mod file;
mod firings;
mod layer;
mod outline;
mod predictors;
pub(crate) mod report;
mod rounding;
mod sketch;
#[cfg(test)]
mod tests;
mod texts;
mod trial;

use std::io::Write;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use serde::Serialize;

pub(crate) use self::down::DOWN_FORMATS;
use self::file::PreparedFile;
use self::layer::Fitted;
pub(crate) use self::layer::Storage;
use self::predictors::Predictors;
use self::report::Report;
use self::texts::Texts;
use super::destination::{Destination, check_output};
use crate::cpu::default_threads;
use crate::engine::ByLayer;
use crate::format::block::Format;
use crate::format::gguf::Element;
use crate::format::locate::Location;
use crate::format::prepared::key;
use crate::model::prepared::{Original, SKETCH_KL, sketch_kl_length};
use crate::model::{Quantisation, Weights};
use crate::plan::{Options, Summary};
use crate::runner::Trace;
use crate::text::{Encode, TextModel};
use crate::{Error, Result};

pub(crate) struct Request<'a> {
    /// As the user named it.
    pub name: String,
    pub model: &'a Location,
    pub output: &'a Path,
    /// Where the report goes, as a web page.
    pub page: Option<&'a Path>,
    pub quantisation: Quantisation,
    /// `None` for the default text.
    pub text: Option<&'a str>,
    /// The most tokens to profile.
    pub tokens: Option<usize>,
    /// Replaces the model's own predictors.
    pub refit: bool,
    pub down_format: Option<Format>,
    /// Its context is the length of the passages that the text is cut into.
    pub options: Options,
}

pub(crate) enum Step<'a> {
    /// The first layer has run, under this plan.
    Started {
        plan: &'a Summary,
        tokens: usize,
    },
    Layers {
        done: usize,
        total: usize,
    },
    /// The file is written, and what skipping costs is being measured.
    Trials {
        done: usize,
        total: usize,
    },
}

pub(crate) type OnStep<'a> = &'a (dyn Fn(Step<'_>) + Sync);

#[derive(Serialize)]
pub(crate) struct Outcome {
    #[serde(flatten)]
    pub report: Report,
    pub file_bytes: u64,
    /// Of each layer.
    pub storage: Vec<Storage>,
}

pub(crate) fn prepare(request: &Request, on_step: OnStep) -> Result<Outcome> {
    request.options.validate()?;
    let threads = request.options.threads.unwrap_or_else(default_threads);
    let mut workers = Vec::new();
    let start = |worker: rayon::ThreadBuilder| thread::Builder::new().spawn(|| worker.run()).map(|it| workers.push(it));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).spawn_handler(start).build();
    let pool = pool.map_err(|it| Error::InvalidInput(format!("cannot start {threads} threads ({it}): choose fewer")));
    let outcome = pool.and_then(|pool| pool.install(|| run(request, on_step)));
    // A GPU's driver tidies up as each thread that used it ends, which must not happen while the process exits.
    workers.into_iter().for_each(|worker| drop(worker.join()));
    outcome
}

/// Why a model cannot be prepared, if it cannot.
fn obstacle(weights: &Weights) -> Option<&'static str> {
    let layers = &weights.config.layers;
    let shares_cache = layers.iter().any(|layer| layer.attention().is_some_and(|it| it.appended_heads() == 0));
    if weights.has_experts() {
        Some("is a mixture of experts, whose router already says what to skip")
    } else if weights.dense_blocks().count() < layers.len() {
        Some("has layers with no feed-forward block, and so cannot be prepared")
    } else if shares_cache || weights.layer_embeddings.is_some() {
        Some("has layers that share a cache or have embeddings of their own, and so cannot be prepared")
    } else {
        None
    }
}

fn run(request: &Request, on_step: OnStep) -> Result<Outcome> {
    request.page.into_iter().chain([request.output]).try_for_each(|path| check_output(path, request.model))?;
    let mut original = Original::open(request.model, request.quantisation)?;
    if let Some(reason) = obstacle(&original.weights) {
        return Err(Error::Unsupported(format!("{} {reason}: run it as it is", request.name)));
    }
    let text_model = TextModel::open(request.model)?;
    if let Location::Folder(folder) = request.model {
        for (name, text) in TextModel::files_in(folder)? {
            original.keys.string(&format!("{}{name}", key::FILE), &text);
        }
    }
    if request.refit {
        // It was chosen for the predictors that go.
        original.keys.0.remove("powerinfer.sparse_threshold");
    }
    let weights = &original.weights;
    let down_formats = weights.dense_blocks().map(|dense| down::format_for(dense, request.down_format));
    let down_formats = down_formats.collect::<Result<Vec<_>>>()?;
    let mut predictors = Predictors::new(&original, request.refit);
    let texts = cut_text(request, weights, &text_model, predictors.are_fitted())?;
    let by_layer = ByLayer::new(weights, &request.options, &texts.fitted)?;
    // The trial loads it all, and must not be the first to find that out.
    by_layer.check_fits(&outline::outline(weights, &down_formats, &predictors)?, &request.options.for_trial())?;

    let destination = Destination::create(request.output)?;
    let page = request.page.map(Destination::create).transpose()?;
    let mut file = PreparedFile::start(&destination, &original, &down_formats)?;
    let (total, tokens, mut storage) = (weights.layers.len(), texts.fitted_tokens(), Vec::new());
    let mut report = Report { model: request.name.clone(), tokens, ..Report::default() };
    let mut unwritten = None;
    let mut write = |layer: Option<(usize, Fitted)>| {
        let Some((index, fitted)) = layer else { return Ok(()) };
        timed("writing", || file.add_layer(index, &fitted))?;
        report.layers.push(fitted.report);
        storage.push(fitted.storage);
        Ok::<_, Error>(())
    };
    for_each_trace(by_layer, total, |index, plan, trace| {
        if index == 0 {
            on_step(Step::Started { plan, tokens });
            on_step(Step::Layers { done: 0, total });
        }
        // A file takes one write at a time, so the other threads fit the next layer meanwhile.
        let fit = || layer::fit(weights, index, trace, down_formats[index], &mut predictors);
        let (fitted, written) = rayon::join(fit, || write(unwritten.take()));
        unwritten = Some((index, written.and(fitted)?));
        on_step(Step::Layers { done: index + 1, total });
        Ok(())
    })?;
    write(unwritten)?;
    let has_sketches = !weights.config.is_relu();
    let kl_slot = has_sketches.then(|| file.add(SKETCH_KL, &[sketch_kl_length(total)], Element::Weight(Format::F32)));
    let kl_slot = kl_slot.transpose()?;
    let write_kl = |kl: &[f32]| {
        let bytes: Vec<_> = kl.iter().flat_map(|kl| kl.to_le_bytes()).collect();
        kl_slot.iter().try_for_each(|slot| slot.write(0, &bytes)).map_err(|error| destination.error(error))
    };
    // The trial needs a file that opens.
    write_kl(&vec![0.0; sketch_kl_length(total)])?;
    let file_bytes = file.finish(tokens)?;

    let mut prepared = reopen(destination.readable_path(), weights)?;
    let on_trial = |done, total| on_step(Step::Trials { done, total });
    trial::run(&mut prepared, &text_model.tokenizer, &request.options, &texts.held_out, &mut report, &on_trial)?;
    let measured = prepared.sketches.as_ref().map(|it| [&it.layer_kl, it.kl.as_flattened()].concat());
    drop(prepared);
    write_kl(&measured.unwrap_or_default())?;
    destination.commit()?;
    if let Some(mut page) = page {
        page.file.write_all(report.to_html().as_bytes()).map_err(|error| page.error(error))?;
        page.commit()?;
    }
    Ok(Outcome { report, file_bytes, storage })
}

/// Logs how long a step of a layer takes.
fn timed<T>(step: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    log::debug!("{step} took {:.2?}", start.elapsed());
    result
}

fn cut_text(request: &Request, weights: &Weights, text_model: &TextModel, trains: bool) -> Result<Texts> {
    let (config, tokenizer) = (&weights.config, &text_model.tokenizer);
    let tokens = match request.text {
        Some(text) => tokenizer.encode(text, Encode { add_bos: false, parse_special: false })?,
        None => calibration::tokens(text_model)?,
    };
    let most = request.tokens.unwrap_or(texts::default_tokens(config, trains));
    let length = request.options.context.unwrap_or(texts::PASSAGE_TOKENS).min(config.max_context);
    Texts::cut(&tokens, tokenizer.bos(), length, most)
}

/// Calls `take` with each layer's index, plan and trace. A GPU runs the next layer meanwhile.
fn for_each_trace(
    mut by_layer: ByLayer,
    layers: usize,
    mut take: impl FnMut(usize, &Summary, &Trace) -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        // Traces are large, so they go round: the profile waits until one is free.
        let ((give_back, free), (hand_over, filled)) = (mpsc::channel(), mpsc::channel());
        let spare = if by_layer.is_on_gpu() { 2 } else { 1 };
        scope.spawn(move || {
            for mut trace in std::iter::repeat_with(Trace::default).take(spare).chain(free).take(layers) {
                let plan = timed("profiling", || by_layer.run_next(&mut trace));
                if hand_over.send(plan.map(|plan| (plan, trace))).is_err() {
                    return;
                }
            }
        });
        filled.into_iter().enumerate().try_for_each(|(index, outcome)| {
            let (plan, trace) = outcome?;
            take(index, &plan, &trace)?;
            // After the last layer nobody wants it.
            give_back.send(trace).or(Ok(()))
        })
    })
}

/// Opens the finished file as a user would, before it replaces anything.
fn reopen(path: &Path, original: &Weights) -> Result<Weights> {
    let location = Location::Gguf(path.into());
    let prepared = Weights::open(&location, Quantisation::None)?;
    TextModel::open(&location)?;
    if prepared.config != original.config {
        return Err(Error::Unsupported("a prepared file cannot hold this model's description".into()));
    }
    Ok(prepared)
}
