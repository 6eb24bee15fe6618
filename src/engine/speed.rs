//! The speed to expect of a loaded model.

use std::time::{Duration, Instant};

use super::batch_room::BatchRoom;
use super::sequence::Sequence;
use super::step::{Admission, Engine};
use crate::kv::{Scope, Token};

/// Tokens are timed until this has passed, since a GPU's first ones are slow.
const TRIAL_TIME: Duration = Duration::from_millis(30);

impl Engine {
    /// Tokens a second at the start of a text: the plan's estimate, or else what a few trial tokens take. There is none
    /// for a model that reads the disk, or whose trial fails.
    pub(crate) fn expected_speed(&mut self) -> Option<f64> {
        let summary = self.summary();
        if summary.expected_tokens_per_second.is_some() || summary.disk_bytes > 0 {
            return summary.expected_tokens_per_second;
        }
        let start = Instant::now();
        let mut quickest = self.time_a_token();
        while quickest.is_some() && start.elapsed() < TRIAL_TIME {
            quickest = quickest.min(self.time_a_token());
        }
        self.runner.take_traffic();
        quickest.map(|time| time.as_secs_f64().recip())
    }

    fn time_a_token(&mut self) -> Option<Duration> {
        let mut sequence = Sequence::new(vec![Token { id: 0, is_sketched: self.has_sketches() }], Scope::private(), 0);
        (sequence.prompt_length, sequence.top_k_suffices) = (0, true);
        let start = Instant::now();
        let has_run = self.schedule(&mut sequence, &mut BatchRoom::new(&self.runner, 0)) == Admission::Scheduled
            && self.step([&mut sequence], None).is_ok();
        let time = start.elapsed();
        self.finish(&mut sequence);
        has_run.then_some(time)
    }
}
