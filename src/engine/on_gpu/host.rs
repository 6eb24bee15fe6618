//! The host's side of a layer: its copy of the input and the mask, and the lanes that use them.

use crate::Result;
use crate::cold::{Fired, Store, run_whole_units};
use crate::cpu::{Activations, FeedForward, Pool};
use crate::engine::meter::Meter;
use crate::model::Description;
use crate::plan::{Lane, Parts, Plan, Units};

pub(super) struct HostLanes {
    values: Vec<f32>,
    input: Activations,
    /// A bit for each neuron.
    mask: Vec<u32>,
    list: Vec<u32>,
    pub fired: Fired,
    feed_forward: FeedForward,
    sum: Vec<f32>,
}

impl HostLanes {
    pub(super) fn new(description: &Description, plan: &Plan) -> Self {
        Self {
            values: vec![0.0; description.width],
            input: Activations::new(1, description.width),
            mask: vec![u32::MAX; description.neurons / 32],
            list: Vec::with_capacity(description.neurons),
            fired: Fired::new(description),
            feed_forward: FeedForward::new(description, 1, plan.summary.threads),
            sum: vec![0.0; description.width],
        }
    }

    /// `read` fills the input, and the mask if the model has one. Without, every neuron stays selected.
    pub(super) fn receive(
        &mut self,
        masked: bool,
        read: impl FnOnce(&mut [f32], &mut [u32]) -> Result<()>,
    ) -> Result<()> {
        read(&mut self.values, if masked { &mut self.mask } else { &mut [] })?;
        self.input.set(&self.values, self.values.len(), self.values.len());
        Ok(())
    }

    /// Leaves in `fired` those of the staged lane's neurons that fire.
    pub(super) fn find_fired(
        &mut self,
        (store, pool): (&Store, &Pool),
        units: &Units,
        parts: Parts,
        meter: &mut Meter,
        meanwhile: &mut dyn FnMut(),
    ) {
        let picked = pick(&self.mask, units, parts, &mut self.list);
        self.fired.find(pool, store.units(units), picked, &self.input, meanwhile);
        meter.add_list(units, Some(Lane::Staged), picked.len(), self.fired.len());
    }

    /// Returns the sum of the CPU lane's share of a layer. `meanwhile` is called at least once.
    pub(super) fn run_cpu_lane(
        &mut self,
        (store, pool): (&Store, &Pool),
        all_units: &[Units],
        meter: &mut Meter,
        meanwhile: &mut dyn FnMut(),
    ) -> &[f32] {
        let Self { input, mask, list, feed_forward, sum, .. } = self;
        sum.fill(0.0);
        let whole = all_units.iter().filter(|units| !units.by_neuron && units.uses(Lane::Cpu));
        run_whole_units((pool, feed_forward), store, whole, input, sum, meanwhile);
        for units in all_units.iter().filter(|units| units.by_neuron) {
            for share in units.shares.iter().filter(|share| share.lane == Lane::Cpu) {
                let picked = pick(mask, units, share.parts, list);
                let fired = feed_forward.neurons(pool, store.units(units), picked, input, sum, meanwhile);
                meter.add_list(units, Some(Lane::Cpu), picked.len(), fired);
            }
        }
        sum
    }
}

/// Some `parts` of the list that `compact.wgsl` makes for `units`.
fn pick<'a>(mask: &[u32], units: &Units, parts: Parts, list: &'a mut Vec<u32>) -> &'a [u32] {
    let neurons = units.first_neuron as u32..(units.first_neuron + units.neurons()) as u32;
    list.clear();
    for word in neurons.start / 32..neurons.end.div_ceil(32) {
        let mut bits = mask[word as usize];
        while bits != 0 {
            let neuron = 32 * word + bits.trailing_zeros();
            list.extend(neurons.contains(&neuron).then(|| neuron - neurons.start));
            bits &= bits - 1;
        }
    }
    &list[parts.of(list.len())]
}
