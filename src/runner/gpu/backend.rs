//! A GPU as a back end.

use std::sync::Arc;

use bytemuck::cast_slice;

use super::executor::Executor;
use super::host::HostLanes;
use super::pages::{self, PageMover};
use super::recording::{Program, Recording};
use super::{batch_io, results};
use crate::cpu::Pool;
use crate::gpu::kernels::BatchRecord;
use crate::gpu::{Extent, Gpu, Timer};
use crate::lanes::Store;
use crate::model::Config;
use crate::plan::{BufferId, Choice, Plan};
use crate::runner::backend::{Backend, Pass, Work};
use crate::runner::batch::{BatchLimits, Outputs};
use crate::runner::profile::{HostTimes, Profile};
use crate::{Error, Result};

/// Its fields are dropped in this order, the device last.
pub(in crate::runner) struct GpuBackend {
    recording: Recording,
    pages: PageMover,
    host: HostLanes,
    batch_record: Box<BatchRecord>,
    /// What the GPU's buffer of choices holds.
    choices: Vec<Choice>,
    times: HostTimes,
    is_profiling: bool,
    store: Store,
    gpu: Arc<Gpu>,
}

impl GpuBackend {
    pub(in crate::runner) fn new(
        gpu: Arc<Gpu>,
        store: Store,
        recording: Recording,
        config: &Config,
        plan: &Plan,
    ) -> Self {
        Self {
            recording,
            pages: PageMover::new(&plan.cache),
            host: HostLanes::new(config, plan),
            batch_record: Box::new(BatchRecord::new(0, 0)),
            choices: plan.layout.choices.clone(),
            times: HostTimes::default(),
            is_profiling: false,
            store,
            gpu,
        }
    }

    fn execute(&mut self, pass: &mut Pass) -> Result<()> {
        let Self { recording, gpu, store, host, times, .. } = self;
        let extent = Extent {
            segments: pass.segments.iter().map(|segment| segment.rows.len()).collect(),
            outputs: pass.output_rows.len(),
            whole_logits: pass.output_rows.iter().rposition(|output| !output.top_k_suffices).map_or(0, |last| last + 1),
        };
        let index = recording.program_for(gpu, pass.plan, store, pass.work, &extent)?;
        let Recording { programs, buffers, tap, .. } = recording;
        let Program { tokens: size, stages, counted, handed_over, submitter, .. } = &mut programs[index];
        if self.is_profiling && submitter.encoder.timer.is_none() {
            submitter.encoder.restart();
            submitter.encoder.timer = Some(Timer::new(gpu)?);
        }
        if self.choices != pass.choices {
            gpu.write(&buffers.get(BufferId::Choices), cast_slice(pass.choices))?;
            pass.choices.clone_into(&mut self.choices);
        }
        batch_io::upload(gpu, buffers, pass, &mut self.batch_record)?;

        let (layout, pool, tokens) = (&pass.plan.layout, pass.pool, pass.rows.len());
        // GEMMs count nothing that they select.
        let is_counted = pass.work == Work::Forward && !(size.is_many() && layout.selects());
        let is_decoding = is_counted && pass.rows.iter().all(|row| row.is_decoded);
        let meter = is_decoding.then_some(&mut *pass.meter);
        submitter.encoder.begin_pass(&extent);
        let mut executor = Executor { gpu, layout, store, pool, buffers, submitter, host, times, meter, tokens };
        executor.execute(stages)?;
        if pass.work == Work::Commit {
            // Nothing comes back, so the host goes on while the GPU works.
            submitter.encoder.end_pass();
            return Ok(());
        }
        let returns_residual = pass.work == Work::Forward && pass.plan.guessing.returns_residual();
        let residual = if returns_residual { &mut *pass.residual } else { &mut [] };
        executor.collect(counted, pass.output_rows, pass.outputs, [residual, pass.streams])?;
        if pass.work != Work::Forward {
            return Ok(());
        }

        let from_disk = store.end_pass(tokens);
        if is_decoding {
            pass.meter.add_pass(tokens, from_disk);
            for &(lane, bytes) in handed_over.iter() {
                pass.meter.add_handed_over(lane, bytes);
            }
        }
        match (tap, &mut pass.trace) {
            (Some(tap), Some(trace)) => tap.read(gpu, pass.rows.len(), trace),
            _ => Ok(()),
        }
    }

    /// Work that stops halfway leaves the mapped buffers out of turn, or a page half written, so none may follow.
    fn fail(&self, error: Error) -> Error {
        let of_device = self.gpu.fail(&error);
        if matches!(error, Error::Io { .. } | Error::FileChanged { .. }) { error } else { of_device }
    }
}

impl Backend for GpuBackend {
    fn run(&mut self, mut pass: Pass) -> Result<()> {
        self.gpu.check()?;
        self.execute(&mut pass).map_err(|error| self.fail(error))
    }

    fn limits(&self) -> BatchLimits {
        self.recording.batching.limits
    }

    fn read_logits(&mut self, output: usize, outputs: &mut Outputs) -> Result<()> {
        self.gpu.check()?;
        results::read_logits(&self.gpu, &self.recording.buffers, output, outputs).map_err(|error| self.fail(error))
    }

    fn copy_page(&mut self, pool: usize, from: u32, to: u32) -> Result<()> {
        self.gpu.check()?;
        let [from, to] = [from, to].map(|page| self.pages.parts(&self.recording.buffers, pool, page));
        pages::copy(&self.gpu, &self.recording.buffers, &from, &to).map_err(|error| self.fail(error))
    }

    fn read_page(&mut self, pool: usize, page: u32, bytes: &mut Vec<u8>, threads: &Pool) -> Result<()> {
        self.gpu.check()?;
        let parts = self.pages.parts(&self.recording.buffers, pool, page);
        self.pages.read(&self.gpu, &parts, bytes, threads).map_err(|error| self.fail(error))
    }

    fn write_page(&mut self, pool: usize, page: u32, bytes: &[u8], threads: &Pool) -> Result<()> {
        self.gpu.check()?;
        let (buffers, parts) = (&self.recording.buffers, self.pages.parts(&self.recording.buffers, pool, page));
        pages::write(&self.gpu, buffers, &parts, bytes, threads).map_err(|error| self.fail(error))
    }

    fn start_profile(&mut self) -> Result<()> {
        // A device that cannot be timed says so now.
        Timer::new(&self.gpu)?;
        (self.times, self.is_profiling) = (HostTimes::default(), true);
        Ok(())
    }

    fn take_profile(&mut self) -> Profile {
        self.is_profiling = false;
        let timers = self.recording.programs.iter_mut().filter_map(|program| program.submitter.encoder.timer.take());
        Profile { kernels: timers.flat_map(|timer| timer.kernels).collect(), host: self.times }
    }

    fn store(&self) -> &Store {
        &self.store
    }
}
