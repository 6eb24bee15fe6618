//! Plans a model for some hardware, and puts its weights in place.

use super::backend::Backend;
use super::cpu::CpuBackend;
use super::gpu::{GpuBackend, Recording};
use super::hardware::Hardware;
use crate::error::Size;
use crate::lanes::{Refusal, Store, Workload};
use crate::model::Weights;
use crate::plan::{Capture, Options, Plan, Summary, plan};
use crate::{Error, Result};

/// How many plans are tried when the driver refuses memory, each smaller than the last.
const ATTEMPTS: usize = 4;

/// It gets the bytes done and their total, and its error ends the load.
pub(crate) type OnLoad<'a> = &'a dyn Fn(u64, u64) -> Result<()>;

/// Loads no weights.
pub(crate) fn plan_only(mut hardware: Hardware, weights: &Weights, options: &Options) -> Result<Summary> {
    let mut summary = measured_plan(weights, &mut hardware, options, true)?.summary;
    summary.notes.extend(hardware.note());
    Ok(summary)
}

pub(super) fn load(
    hardware: &mut Hardware,
    weights: &Weights,
    options: &Options,
    on_load: OnLoad,
) -> Result<(Box<dyn Backend>, Plan)> {
    let (mut options, mut notes, mut refused) = (options.clone(), Vec::new(), None);
    loop {
        // A budget that was cut here is not the user's, so the refusal says more than its own error would.
        let mut plan =
            measured_plan(weights, hardware, &options, false).map_err(|error| refused.take().unwrap_or(error))?;
        let device_note = hardware.note();
        if let Some(gpu) = &hardware.gpu {
            gpu.limit_vram(usize::try_from(plan.summary.vram_budget_bytes).unwrap_or(usize::MAX));
        }
        let Refusal { error, pinned_bytes } = match place(weights, &plan, hardware, options.capture, on_load) {
            Ok(backend) => {
                plan.summary.notes.extend(notes.into_iter().chain(device_note));
                // The bands would keep the files open.
                plan.layout.slabs.clear();
                return Ok((backend, plan));
            }
            Err(refusal) => refusal,
        };
        let may_retry = matches!(error, Error::OutOfMemory(_)) && notes.len() + 1 < ATTEMPTS;
        let Some(gpu) = hardware.gpu.as_ref().filter(|_| may_retry) else { return Err(error) };
        gpu.finish()?;
        let smaller = if let Some(pinned) = pinned_bytes {
            hardware.machine.pinned_limit = pinned as u64 / 8 * 7;
            hardware.machine.pinned_limit
        } else {
            *options.vram_budget.insert(plan.summary.vram_bytes.min(gpu.vram_peak_bytes(0) as u64) / 8 * 7)
        };
        notes.push(format!("{error}, so the plan was made again for {}", Size(smaller)));
        refused = Some(error);
    }
}

/// A card is measured only for a model that needs its lanes, unless the speed to expect is wanted, or a drafter's guesses
/// must be weighed. An integrated GPU always is, since its speed sets the size of its submissions.
fn measured_plan(weights: &Weights, hardware: &mut Hardware, options: &Options, for_speed: bool) -> Result<Plan> {
    let for_speed = for_speed || options.guessing.drafter.is_some();
    if hardware.machine.rates.is_none() && (for_speed || hardware.gpu.is_some()) {
        // What goes to RAM depends on the lanes, so its budget is left for the real plan.
        let rough = plan(weights, &hardware.machine, &Options { ram_budget: Some(u64::MAX), ..options.clone() })?;
        let is_integrated = hardware.machine.gpu.as_ref().is_some_and(|memory| memory.unified);
        if !for_speed && !is_integrated && rough.summary.host_bytes == 0 {
            return plan(weights, &hardware.machine, options);
        }
        hardware.measure(rough.summary.vram_budget_bytes, Workload::of(weights))?;
    }
    plan(weights, &hardware.machine, options)
}

pub(super) fn place(
    weights: &Weights,
    plan: &Plan,
    hardware: &Hardware,
    capture: Option<Capture>,
    on_load: OnLoad,
) -> Result<Box<dyn Backend>, Refusal> {
    let store = Store::load(plan, hardware.gpu.as_deref(), &hardware.pool, on_load)?;
    let Some(gpu) = &hardware.gpu else { return Ok(Box::new(CpuBackend::new(weights, plan, store, capture))) };
    let recording = Recording::new(gpu, &weights.config, plan, &store, capture)?;
    Ok(Box::new(GpuBackend::new(gpu.clone(), store, recording, &weights.config, plan)))
}
