//! Checks a GPU: its kernels one by one, and then whole models through each lane against the CPU back end.

mod speeds;

use serde::Serialize;

pub(crate) use self::speeds::Speeds;
use super::evaluator::Evaluator;
use super::step::Engine;
use crate::gpu::check::{Finding, Findings, Measure, check_kernels};
use crate::gpu::{Gpu, Tuning, find_adapter};
use crate::lanes::Workload;
use crate::model::made_up::{MadeUp, VOCABULARY};
use crate::model::{CacheType, Weights};
use crate::plan::{DeviceChoice, Lane, Options, Rates};
use crate::runner::Hardware;
use crate::{Error, Result};

const PROMPT: usize = 19;
const DECODED: usize = 12;
/// The cache, and the factors of matrix units, are f16 or coarser.
const ALLOWED: f32 = 1e-2;
/// What measuring the lanes may take of VRAM.
const PROBE_BYTES: u64 = 1 << 30;

#[derive(Serialize)]
pub(crate) struct Report {
    pub device: String,
    pub backend: String,
    pub driver: String,
    /// What computed the stored values.
    pub reference: String,
    pub passed: usize,
    pub failed: usize,
    pub findings: Vec<Finding>,
    pub speeds: Option<Speeds>,
    #[serde(skip)]
    pub tuning: Tuning,
    /// The measured speeds, if a model was run.
    #[serde(skip)]
    pub rates: Option<Rates>,
}

/// Runs the checks that have `only` in their names.
pub(crate) fn check(device: &DeviceChoice, only: &str, on_finding: &dyn Fn(&Finding)) -> Result<Report> {
    let no_gpu = || Error::Device("there is no GPU to check: name one from `emberline devices` with --device".into());
    let adapter = find_adapter(device)?.ok_or_else(no_gpu)?;
    let gpu = open_unchecked(&adapter)?;
    let (info, tuning, mut findings) = (gpu.info.clone(), gpu.tuning, Findings::new(only, on_finding));
    let reference = check_kernels(&gpu, &mut findings);
    drop(gpu);

    let mut hardware = None;
    for model in MadeUp::ALL {
        let alone = Lane::ALL.map(|lane| (vec![lane], 0.5));
        for (lanes, hot_ratio) in [(Vec::new(), 1.0)].into_iter().chain(alone).chain([(Lane::ALL.into(), 0.5)]) {
            let names: Vec<_> = lanes.iter().map(|lane| lane.name()).collect();
            let place = if lanes.is_empty() { "all hot".into() } else { format!("lanes {}", names.join(",")) };
            let options = Options {
                hot_ratio: Some(hot_ratio),
                lanes: Some(lanes).filter(|lanes| !lanes.is_empty()),
                fetch: (model == MadeUp::Sketched).then_some(0.5),
                cache_type: if model == MadeUp::Dense { CacheType::Q8_0 } else { CacheType::F16 },
                ..Options::default()
            };
            findings.check(format!("{} model, {place}", model.name()), || {
                let weights = model.weights()?;
                let (expected, _) = logits(Hardware::new(None, Some(1))?, &weights, &options)?;
                let (actual, used) =
                    logits(hardware.take().map_or_else(|| measured(&adapter), Ok)?, &weights, &options)?;
                hardware = Some(used);
                Ok(Measure::of_all(&actual, &expected, ALLOWED))
            });
        }
    }

    let mut speeds = None;
    findings.check("speeds of a made-up model".into(), || {
        let (found, used) = speeds::speeds(hardware.take().map_or_else(|| measured(&adapter), Ok)?)?;
        (speeds, hardware) = (Some(found), Some(used));
        Ok(Measure::default())
    });

    if findings.all.is_empty() {
        return Err(Error::InvalidInput(format!("no check has {only:?} in its name")));
    }
    let passed = findings.all.iter().filter(|finding| finding.passed).count();
    Ok(Report {
        device: info.name,
        backend: info.backend.to_string(),
        driver: format!("{} {}", info.driver, info.driver_info),
        reference,
        passed,
        failed: findings.all.len() - passed,
        findings: findings.all,
        speeds,
        tuning,
        rates: hardware.and_then(|hardware| hardware.machine.rates),
    })
}

/// Opens the device with its quickest kernels. A fast path that is wrong, or cannot even be timed, must show in a check.
fn open_unchecked(adapter: &wgpu::Adapter) -> Result<Gpu> {
    let mut gpu = Gpu::open(adapter)?;
    let Ok(quickest) = gpu.quickest_tuning() else { return Gpu::open(adapter) };
    gpu.tuning = quickest;
    Ok(gpu)
}

fn measured(adapter: &wgpu::Adapter) -> Result<Hardware> {
    let mut hardware = Hardware::new(Some(open_unchecked(adapter)?), None)?;
    let free = hardware.machine.gpu.as_ref().and_then(|memory| memory.free);
    hardware.measure(free.unwrap_or(0).min(PROBE_BYTES), Workload::LARGE_DENSE)?;
    Ok(hardware)
}

/// The logits after a prompt, and after each of some decoded tokens.
fn logits(hardware: Hardware, weights: &Weights, options: &Options) -> Result<(Vec<f32>, Hardware)> {
    let mut evaluator = Evaluator::new(Engine::load_on(hardware, weights.clone(), options, &|_, _| Ok(()))?);
    let tokens: Vec<_> = (0..PROMPT + DECODED).map(|index| (index * 37 % VOCABULARY) as u32).collect();
    let mut all = Vec::new();
    for step in [&tokens[..PROMPT]].into_iter().chain(tokens[PROMPT..].chunks(1)) {
        all.extend(evaluator.feed(step)?);
    }
    Ok((all, evaluator.into_hardware()))
}
