//! The host's side of a layer: its copy of the inputs and the masks, and the lanes that use them.

use std::ops::Range;

use bytemuck::cast_slice;

use super::batching::most_gemv_rows;
use super::buffers::{Buffers, selection_words};
use super::posting::masks_start;
use crate::Result;
use crate::cpu::Activations;
use crate::gpu::{Exchange, Gpu};
use crate::lanes::{Fired, HostFfn, Listed, Reader, pick};
use crate::model::Config;
use crate::plan::routes::{ExpertBatch, ON_HOST, Route, UPLOADED};
use crate::plan::{BufferId, Lane, LayerLayout, PITCH, Parts, Plan, Units};

/// An expert to upload, and its place among the slots that it goes to.
pub(super) struct Wanted {
    pub expert: u32,
    pub tokens: u32,
    pub slot: usize,
}

/// What each token runs of the layer in hand: a bit for each neuron, or its routes.
pub(super) struct Masks {
    /// `[token][pitch]`
    words: Vec<u32>,
    pitch: usize,
}

impl Masks {
    fn of(&self, token: usize) -> &[u32] {
        &self.words[token * self.pitch..][..self.pitch]
    }

    /// The routes of those of the `tokens` that the batch has, each with its token. The shared expert's and the guesses are
    /// left out.
    pub(super) fn routes(&self, tokens: Range<usize>) -> impl Iterator<Item = (usize, Route)> {
        let masks = self.words.chunks(self.pitch).enumerate().take(tokens.end).skip(tokens.start);
        masks.flat_map(|(token, words)| {
            let routes = cast_slice::<_, Route>(words);
            routes[..routes.len() / 2].iter().map(move |&route| (token, route))
        })
    }

    /// The next mixture's experts that the batch's tokens are guessed to miss.
    pub(super) fn guessed_misses(&self) -> impl Iterator<Item = u32> {
        let guesses = self.words.chunks(self.pitch).flat_map(|words| {
            let routes = cast_slice::<_, Route>(words);
            &routes[routes.len() / 2 + 1..]
        });
        guesses.filter(|guess| guess.source == UPLOADED).map(|guess| guess.expert)
    }
}

pub(super) struct HostLanes {
    hidden_size: usize,
    most_tokens: usize,
    /// `[token][hidden_size]`: the layer's inputs if there is an exchange, and otherwise the CPU lane's sums.
    values: Vec<f32>,
    input: Activations,
    /// The input of the token whose gates are computed.
    one_input: Activations,
    pub masks: Masks,
    pub expert_batches: Vec<ExpertBatch>,
    pub wanted: Vec<Wanted>,
    /// Experts uploaded so far. It picks the next staging buffer.
    pub uploads: usize,
    list: Vec<u32>,
    pub fired: Fired,
    ffn: HostFfn,
}

impl HostLanes {
    pub(super) fn new(config: &Config, plan: &Plan) -> Self {
        let experts = config.moe_layers().map(|moe| moe.experts).max().unwrap_or(0);
        let (hidden_size, ffn_size) = (config.hidden_size, config.most(|layer| layer.ffn.dense_size()));
        let most_tokens = most_gemv_rows(&plan.layout, plan.pace.segments);
        let mask_words = most_tokens * config.most(|layer| selection_words(layer.ffn));
        Self {
            hidden_size,
            most_tokens,
            values: vec![0.0; most_tokens * hidden_size],
            input: Activations::new(most_tokens, hidden_size),
            one_input: Activations::new(1, hidden_size),
            masks: Masks { words: Vec::with_capacity(mask_words), pitch: 0 },
            expert_batches: Vec::with_capacity(experts),
            wanted: Vec::with_capacity(experts),
            uploads: 0,
            list: Vec::with_capacity(ffn_size),
            fired: Fired::new(ffn_size),
            ffn: HostFfn::new(config, most_tokens, plan.summary.threads),
        }
    }

    /// Takes a layer's inputs for so many `tokens`, and their masks or routes if it has any. Otherwise every neuron is
    /// selected.
    pub(super) fn receive(&mut self, gpu: &Gpu, buffers: &Buffers, layer: &LayerLayout, tokens: usize) -> Result<()> {
        let (width, pitch) = (self.hidden_size, selection_words(layer.spec.ffn));
        let values = &mut self.values[..tokens * width];
        self.masks.pitch = pitch;
        self.masks.words.clear();
        self.masks.words.resize(tokens * pitch, u32::MAX);
        let masks = if layer.selects() || layer.moe.is_some() { &mut self.masks.words[..] } else { &mut [] };

        let Some(exchange) = &buffers.exchange else {
            values.fill(0.0);
            return buffers.receive(gpu, BufferId::LaneReadBack, |bytes| {
                let (floats, words) = bytes.split_at(masks_start(self.most_tokens, width));
                let input_pitch = width.next_multiple_of(PITCH);
                self.input.set(&cast_slice(floats)[..tokens * input_pitch], width, input_pitch);
                masks.copy_from_slice(&cast_slice(words)[..masks.len()]);
            });
        };
        for (token, values) in values.chunks_mut(width).enumerate() {
            exchange.take_input(gpu, token, values)?;
        }
        // Meanwhile the GPU is still selecting.
        self.input.set(values, width, width);
        exchange.lock_sums().floats()[..tokens * width].fill(0.0);
        for (token, mask) in masks.chunks_mut(pitch).enumerate() {
            exchange.take_mask(gpu, token, mask)?;
        }
        Ok(())
    }

    /// Leaves in `fired` those of a token's staged neurons that fire, and returns how many were picked. A token past the
    /// batch's last has none.
    pub(super) fn find_fired(&mut self, reader: Reader, units: &Units, parts: Parts, token: usize) -> usize {
        if token >= self.input.tokens() {
            self.fired.clear();
            return 0;
        }
        let picked = pick(self.masks.of(token), units, parts, &mut self.list);
        let input = self.one_input.of_tokens(&self.input, token..token + 1);
        self.fired.find(reader.pool, reader.store.units(units), picked, input);
        picked.len()
    }

    /// Sums the CPU lane's share of a layer's experts, or of the units at these `indices`, for each token. The sums go to the
    /// `exchange`, or else to [`Self::sums`]. `count` is as for [`HostFfn::run_listed`].
    pub(super) fn run_cpu_lane(
        &mut self,
        reader: Reader,
        layer: &LayerLayout,
        indices: &[usize],
        exchange: Option<&Exchange>,
        mut count: impl FnMut(&Units, usize, usize),
    ) -> Result<()> {
        let Self { input, masks, ffn, .. } = self;
        let mut shared_sums = exchange.map(Exchange::lock_sums);
        let sums = shared_sums.as_mut().map_or(&mut self.values[..], |shared| shared.floats());
        let sums = &mut sums[..input.tokens() * self.hidden_size];
        let all_units = indices.iter().map(|&index| &layer.units[index]);
        if let Some(moe) = &layer.moe {
            let routes = masks.routes(0..input.tokens()).filter(|(_, route)| route.source == ON_HOST);
            ffn.run_experts(reader, moe, routes, input, sums)?;
        } else if all_units.clone().any(|units| units.by_neuron) {
            let parts = all_units.filter_map(|units| Some((units, units.parts_of(Lane::Cpu)?)));
            for token in 0..input.tokens() {
                ffn.run_listed(
                    reader,
                    parts.clone(),
                    Listed { input, token, mask: masks.of(token) },
                    sums,
                    &mut count,
                )?;
            }
        } else {
            ffn.run_whole(reader, all_units, input, sums);
        }
        Ok(())
    }

    /// The CPU lane's sums, where there is no exchange.
    pub(super) fn sums(&self) -> &[f32] {
        &self.values[..self.input.tokens() * self.hidden_size]
    }
}
