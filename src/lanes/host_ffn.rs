//! Feed-forward blocks on the host, for any number of tokens. The CPU lane and the CPU back end both run these.

use super::store::expert_units;
use super::{Store, pick};
use crate::Result;
use crate::cpu::{Activations, FeedForward, Pool, Write, add_scaled, add_to_each, multiply};
use crate::model::Config;
use crate::plan::routes::Route;
use crate::plan::{ExpertShard, MoeLayout, Parts, Tier, Units, WeightMatrix};

/// Items in a batch on the stack.
const BATCH: usize = 8;

/// The weights, and the threads that read them.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub store: &'a Store,
    pub pool: &'a Pool,
}

impl Reader<'_> {
    /// Returns the outputs for each token, which is the pitch of `out`.
    pub(crate) fn multiply(self, matrix: &WeightMatrix, input: &Activations, out: &mut [f32], write: Write) -> usize {
        let pitch = matrix.iter().map(|shard| shard.rows.rows).sum();
        let mut first = 0;
        in_batches(matrix.iter().map(|shard| self.store.rows(shard.place, shard.rows)), |rows| {
            multiply(self.pool, rows, input, &mut out[first..input.tokens() * pitch], pitch, write);
            first += rows.iter().map(|it| it.rows).sum::<usize>();
        });
        pitch
    }
}

/// One token's selection among a layer's neurons.
pub(crate) struct Listed<'a> {
    pub input: &'a Activations,
    pub token: usize,
    /// A bit for each of the layer's neurons.
    pub mask: &'a [u32],
}

/// Every method adds to `out`, which is `[token][hidden_size]`. No bit of a token's sum depends on the other tokens.
pub(crate) struct HostFfn {
    pub feed_forward: FeedForward,
    hidden_size: usize,
    /// The inputs of the tokens that some neurons run for.
    some_inputs: Activations,
    list: Vec<u32>,
    /// Routes with their tokens, by expert.
    routes: Vec<(usize, Route)>,
    /// The weight that each of an expert's tokens gives it, and its output for each.
    expert_weights: Vec<f32>,
    expert_outputs: Vec<f32>,
}

impl HostFfn {
    pub(crate) fn new(config: &Config, most_tokens: usize, threads: usize) -> Self {
        let (hidden_size, most_neurons) = (config.hidden_size, config.most(|layer| layer.ffn.neurons_at_once()));
        let top_k = config.most_top_k();
        Self {
            feed_forward: FeedForward::new(hidden_size, most_neurons, most_tokens, threads),
            hidden_size,
            some_inputs: Activations::new(most_tokens, hidden_size),
            list: Vec::with_capacity(config.most(|layer| layer.ffn.dense_size())),
            routes: Vec::with_capacity(most_tokens * top_k),
            expert_weights: Vec::with_capacity(most_tokens),
            expert_outputs: vec![0.0; if top_k > 0 { most_tokens * hidden_size } else { 0 }],
        }
    }

    /// Runs every neuron of some `units` whose `down` is by output.
    pub(crate) fn run_whole<'a>(
        &mut self,
        Reader { store, pool }: Reader<'a>,
        units: impl Iterator<Item = &'a Units>,
        input: &Activations,
        out: &mut [f32],
    ) {
        in_batches(units.map(|it| store.units(it)), |runs| self.feed_forward.runs(pool, runs, input, out));
    }

    /// Runs some parts of a token's lists, for units whose `down` is by neuron. `count` gets the units, how many of
    /// their neurons were picked, and how many of those fired.
    ///
    /// A thread's share of a list lies at much the same neurons for every token. So what the next token wants too is
    /// still in that core's cache.
    pub(crate) fn run_listed<'a>(
        &mut self,
        Reader { store, pool }: Reader,
        parts: impl Iterator<Item = (&'a Units, Parts)> + Clone,
        Listed { input, token, mask }: Listed,
        out: &mut [f32],
        mut count: impl FnMut(&Units, usize, usize),
    ) -> Result<()> {
        let Self { feed_forward, some_inputs, list, .. } = self;
        let out = &mut out[token * self.hidden_size..][..self.hidden_size];
        let on_disk = parts.clone().find(|(units, _)| units.place.tier == Tier::Disk).map(|(units, parts)| {
            (units, store.read_neurons(units.place, pick(mask, units, parts, list).iter().copied()))
        });
        let input = some_inputs.of_tokens(input, token..token + 1);
        for (units, parts) in parts.filter(|(units, _)| units.place.tier != Tier::Disk) {
            let picked = pick(mask, units, parts, list);
            count(units, picked.len(), feed_forward.neurons(pool, store.units(units), picked, input, out));
        }
        if let Some((units, mut reading)) = on_disk {
            while let Some(some) = reading.next_neurons(units)? {
                count(units, some.neurons.len(), feed_forward.neurons(pool, some.rows, some.in_order, input, out));
            }
        }
        Ok(())
    }

    /// Runs some `routes`, each with its token, and reads each of their experts once. A token's experts are added in
    /// the order of their numbers.
    pub(crate) fn run_experts(
        &mut self,
        reader: Reader,
        moe: &MoeLayout,
        routes: impl Iterator<Item = (usize, Route)>,
        input: &Activations,
        out: &mut [f32],
    ) -> Result<()> {
        self.routes.clear();
        self.routes.extend(routes);
        self.routes.sort_unstable_by_key(|&(token, route)| (route.expert, token));
        for shard in &moe.shards {
            self.run_shard(reader, moe, shard, input, out)?;
        }
        Ok(())
    }

    fn run_shard(
        &mut self,
        Reader { store, pool }: Reader,
        moe: &MoeLayout,
        shard: &ExpertShard,
        input: &Activations,
        out: &mut [f32],
    ) -> Result<()> {
        let Self { feed_forward, hidden_size, some_inputs, routes, expert_weights, expert_outputs, .. } = self;
        let Some(host_copy) = shard.host_copy else { return Ok(()) };
        let is_in_shard = |alike: &&[(usize, Route)]| shard.experts.contains(&(alike[0].1.expert as usize));
        let mut by_expert = routes.chunk_by(|(_, a), (_, b)| a.expert == b.expert).filter(is_in_shard);
        if input.tokens() == 1 && host_copy.tier != Tier::Disk {
            // Several at once, since one is too little work for many threads.
            in_batches(by_expert.map(|alike| alike[0].1), |some| {
                let route = |index: usize| some[index.min(some.len() - 1)];
                let start = |index| (route(index).expert as usize - shard.experts.start) * moe.rows.bytes();
                let experts: [_; BATCH] = std::array::from_fn(|index| {
                    expert_units(&store.bytes(host_copy)[start(index)..], moe, route(index).expert)
                });
                let weights: [_; BATCH] = std::array::from_fn(|index| route(index).weight);
                feed_forward.weighted_runs(pool, &experts[..some.len()], &weights, input, out);
            });
            return Ok(());
        }
        let wanted = by_expert.clone().map(|alike| (alike[0].1.expert, alike.len() as u32));
        store.each_expert(moe, shard, wanted, |_, bytes| {
            let alike = by_expert.next().expect("experts come in the order in which they were asked for");
            some_inputs.copy_tokens(input, alike.iter().map(|&(token, _)| token));
            expert_weights.clear();
            expert_weights.extend(alike.iter().map(|(_, route)| route.weight));
            let outputs = &mut expert_outputs[..alike.len() * *hidden_size];
            outputs.fill(0.0);
            // The bias joins the sum after the product does, as it does for one token, so that the bits are the same.
            let mut expert = expert_units(bytes, moe, alike[0].1.expert);
            let down_bias = expert.down_bias.take();
            feed_forward.weighted_runs(pool, &[expert], expert_weights, some_inputs, outputs);
            for (output, (token, route)) in outputs.chunks(*hidden_size).zip(alike) {
                let sums = &mut out[token * *hidden_size..][..*hidden_size];
                add_to_each(sums, output);
                if let Some(bias) = down_bias {
                    add_scaled(sums, route.weight, bias);
                }
            }
            Ok(())
        })
    }
}

/// Gives `items` to `take` a few at a time, from the stack.
fn in_batches<T: Copy>(mut items: impl Iterator<Item = T>, mut take: impl FnMut(&[T])) {
    while let Some(first) = items.next() {
        let mut batch = [first; BATCH];
        let more = batch[1..].iter_mut().zip(&mut items).map(|(place, item)| *place = item).count();
        take(&batch[..=more]);
    }
}
