//! The CPU as a back end. No bit of a row's results depends on the other segments of its batch.

use super::cache::MixerCache;
use super::state::{Run, State};
use crate::cpu::Pool;
use crate::lanes::{Reader, Store};
use crate::model::Weights;
use crate::plan::{Capture, MAX_SEGMENTS, Plan, most_tentative_rows};
use crate::runner::backend::{Backend, Pass, Work};
use crate::runner::batch::{BatchLimits, Outputs, Sharing};
use crate::runner::forward::{Steps, forward};
use crate::runner::profile::Profile;
use crate::{Error, Result};

pub(in crate::runner) struct CpuBackend {
    store: Store,
    state: State,
    /// The pool that each layer's cache belongs to.
    pools: Vec<usize>,
    tentative_rows: usize,
}

impl CpuBackend {
    pub(in crate::runner) fn new(weights: &Weights, plan: &Plan, store: Store, capture: Option<Capture>) -> Self {
        let pools = plan.cache.layers.iter().map(|layer| layer.pool).collect();
        let tentative_rows = most_tentative_rows(&weights.config, plan.pace.chunk);
        Self { store, state: State::new(weights, plan, capture), pools, tentative_rows }
    }

    fn caches_of(&mut self, pool: usize) -> impl Iterator<Item = &mut MixerCache> {
        self.state.caches.iter_mut().zip(&self.pools).filter(move |(_, own)| **own == pool).map(|(cache, _)| cache)
    }
}

impl Backend for CpuBackend {
    fn run(&mut self, pass: Pass) -> Result<()> {
        let (layout, weights) = (&pass.plan.layout, Reader { store: &self.store, pool: pass.pool });
        let mut run = Run { state: &mut self.state, weights, pass, outcome: Ok(()) };
        match run.pass.work {
            Work::Forward => forward(layout, &mut run),
            Work::Head | Work::HeadOfGiven => {
                run.head(layout.head.as_ref().expect("a model that is asked for logits has a head"));
                return Ok(());
            }
            Work::Commit => {
                run.commit();
                return Ok(());
            }
        }
        if let Some(trace) = run.pass.trace {
            trace.outputs.extend_from_slice(run.pass.residual);
        }
        run.outcome?;
        let from_disk = self.store.end_pass(run.pass.rows.len());
        let decoded = run.pass.rows.iter().filter(|row| row.is_decoded).count();
        if decoded > 0 {
            run.pass.meter.add_pass(decoded, from_disk);
        }
        Ok(())
    }

    fn limits(&self) -> BatchLimits {
        BatchLimits { segments: MAX_SEGMENTS, sharing: Sharing::BesideChunk, tentative_rows: self.tentative_rows }
    }

    /// Every pass gives all the logits.
    fn read_logits(&mut self, _output: usize, _outputs: &mut Outputs) -> Result<()> {
        Ok(())
    }

    fn copy_page(&mut self, pool: usize, from: u32, to: u32) -> Result<()> {
        for cache in self.caches_of(pool) {
            cache.copy_page(from, to);
        }
        Ok(())
    }

    fn read_page(&mut self, pool: usize, page: u32, bytes: &mut Vec<u8>, _threads: &Pool) -> Result<()> {
        bytes.clear();
        for cache in self.caches_of(pool) {
            cache.for_page_parts(page, |part| bytes.extend_from_slice(part));
        }
        bytes.shrink_to_fit();
        Ok(())
    }

    fn write_page(&mut self, pool: usize, page: u32, mut bytes: &[u8], _threads: &Pool) -> Result<()> {
        for cache in self.caches_of(pool) {
            cache.for_page_parts(page, |part| {
                part.copy_from_slice(
                    bytes.split_off(..part.len()).expect("the bytes are those of a page of this pool"),
                );
            });
        }
        Ok(())
    }

    fn start_profile(&mut self) -> Result<()> {
        Err(Error::Unsupported("only a GPU's kernels can be profiled".into()))
    }

    fn take_profile(&mut self) -> Profile {
        Profile::default()
    }

    fn store(&self) -> &Store {
        &self.store
    }
}
