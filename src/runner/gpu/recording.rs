//! A model's buffers, and the programs that are recorded over them: one for each work and size of batch that has been met.

use bytemuck::cast_slice;

use super::batching::{Batching, WIDEST};
use super::buffers::Buffers;
use super::ffn::runs;
use super::graph::{Counted, Graph, Stage};
use super::recorder::Recorder;
use super::submitter::Submitter;
use super::tap::Tap;
use crate::Result;
use crate::gpu::kernels::{Kernels, Tokens};
use crate::gpu::{Extent, Gpu, Parameters};
use crate::lanes::Store;
use crate::model::Config;
use crate::plan::{BufferId, Capture, Lane, MoeLayout, Plan, SHORT_CHUNK};
use crate::runner::backend::Work;

pub(super) struct Program {
    work: Work,
    pub tokens: Tokens,
    pub stages: Vec<Stage>,
    pub counted: Vec<Counted>,
    pub handed_over: Vec<(Lane, usize)>,
    pub submitter: Submitter,
}

pub(in crate::runner) struct Recording {
    pub(super) programs: Vec<Program>,
    pub(super) batching: Batching,
    parameters: Parameters,
    pub(super) buffers: Buffers,
    pub(super) tap: Option<Tap>,
    config: Config,
    capture: Option<Capture>,
}

impl Recording {
    pub(in crate::runner) fn new(
        gpu: &Gpu,
        config: &Config,
        plan: &Plan,
        store: &Store,
        capture: Option<Capture>,
    ) -> Result<Self> {
        let buffers = Buffers::new(gpu, plan, config)?;
        let mut vectors = Vec::new();
        for vector in &plan.layout.vectors {
            vectors.extend_from_slice(&vector.values);
            vectors.resize(vector.end() / 4, 0.0);
        }
        gpu.write(&buffers.get(BufferId::Vectors), cast_slice(&vectors))?;
        gpu.write(&buffers.get(BufferId::Choices), cast_slice(&plan.layout.choices))?;
        if let Some(binding) = buffers.find(BufferId::CacheEntries) {
            let entries: Vec<_> = plan.layout.moe_layers().flat_map(MoeLayout::cache_entries).collect();
            gpu.write(&binding, cast_slice(&entries))?;
        }

        let tap = match capture {
            Some(Capture::Layer) => {
                Some(Tap::new(gpu, plan, config, Some(runs(&plan.layout.layers[0].units, &buffers)))?)
            }
            Some(Capture::Residual) => Some(Tap::new(gpu, plan, config, None)?),
            Some(Capture::Energy) | None => None,
        };
        let batching = Batching::new(config, plan, &gpu.tuning, capture);
        let mut first_programs = vec![(Work::Forward, WIDEST)];
        first_programs.extend(tap.is_none().then_some((Work::Forward, Tokens::ONE)));
        first_programs.extend((!plan.layout.loans.is_empty()).then_some((Work::Forward, Tokens::Many(SHORT_CHUNK))));
        // A software adapter takes long to compile kernels that may never be needed.
        if !gpu.is_software() {
            first_programs.extend(batching.programs_for_guesses(config, plan));
        }
        let mut recording = Self {
            programs: Vec::new(),
            batching,
            parameters: Parameters::new(buffers.get(BufferId::Parameters)),
            buffers,
            tap,
            config: config.clone(),
            capture,
        };
        recording.add_programs(gpu, plan, store, &first_programs)?;
        Ok(recording)
    }

    /// The index of the program for this `work` on a batch. It is recorded and compiled when it is first needed.
    pub(super) fn program_for(
        &mut self,
        gpu: &Gpu,
        plan: &Plan,
        store: &Store,
        work: Work,
        extent: &Extent,
    ) -> Result<usize> {
        let tokens = self.batching.tokens_for(work, extent);
        if let Some(index) = self.programs.iter().position(|program| (program.work, program.tokens) == (work, tokens)) {
            return Ok(index);
        }
        self.add_programs(gpu, plan, store, &[(work, tokens)])?;
        Ok(self.programs.len() - 1)
    }

    /// They are linked together, so that their kernels compile side by side.
    fn add_programs(&mut self, gpu: &Gpu, plan: &Plan, store: &Store, sizes: &[(Work, Tokens)]) -> Result<()> {
        let record = |&(work, tokens): &(Work, Tokens)| {
            let Self { config, buffers, capture, .. } = &*self;
            let kernels = Kernels { tuning: &gpu.tuning, tokens, batch: buffers.get(BufferId::Batch) };
            let (graph, partials, tap) = (Graph::default(), Vec::new(), self.tap.as_ref());
            let loans = if tokens.most() > SHORT_CHUNK { &plan.layout.loans[..] } else { &[] };
            Recorder { config, plan, store, buffers, kernels, loans, capture: *capture, graph, partials, tap }
                .record(work)
        };
        let mut graphs: Vec<_> = sizes.iter().map(record).collect();
        let all = graphs.iter_mut().flat_map(|graph| graph.command_lists.iter_mut().map(std::mem::take)).collect();
        let mut linked = gpu.link(all, &mut self.parameters)?.into_iter();
        for (&(work, tokens), Graph { stages, command_lists, counted, handed_over, .. }) in sizes.iter().zip(graphs) {
            let own = linked.by_ref().take(command_lists.len()).collect();
            let submitter = Submitter::new(own, !tokens.is_many());
            self.programs.push(Program { work, tokens, stages, counted, handed_over, submitter });
        }
        Ok(())
    }
}
