//! A loaded model, shared by its sessions.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use super::{Activity, ModelBuilder, Network, OnProgress, Plan, Session};
use crate::Result;
use crate::gpu::BorrowedDevice;
use crate::text::{Encode, Sampling, TextModel};

/// A loaded model. Clones share it, and its memory is freed when the last clone or session is dropped.
#[derive(Clone)]
pub struct Model {
    pub(super) shared: Arc<Shared>,
}

pub(super) struct Shared {
    network: Mutex<Network>,
    pub text: TextModel,
    /// The length of a row of logits.
    pub vocabulary: usize,
    pub plan: Plan,
    borrowed: Option<BorrowedDevice>,
    pub on_progress: OnProgress,
}

impl Model {
    /// Starts to describe a model to load.
    ///
    /// `name` is a GGUF file, a Hugging Face folder, `org/repo` or `org/repo:quant` on the hub, or a short name such as
    /// `smollm2-360m`. Only the hub's names and short names touch the network, and not once their files are cached.
    pub fn builder(name: impl AsRef<Path>) -> ModelBuilder {
        ModelBuilder::new(name.as_ref())
    }

    pub(crate) fn new(
        network: Network,
        text: TextModel,
        on_progress: OnProgress,
        borrowed: Option<BorrowedDevice>,
    ) -> Self {
        let (vocabulary, plan) = (network.vocabulary(), Plan::new(network.summary()));
        Self {
            shared: Arc::new(Shared { network: Mutex::new(network), text, vocabulary, plan, borrowed, on_progress }),
        }
    }

    pub(crate) fn text(&self) -> &TextModel {
        &self.shared.text
    }

    /// The length of a row of logits.
    pub(crate) fn vocabulary(&self) -> usize {
        self.shared.vocabulary
    }

    /// Makes the next prompt be computed whole.
    pub(crate) fn empty_cache(&self) {
        self.shared.network().rewind(0);
    }

    /// What went where.
    pub fn plan(&self) -> &Plan {
        &self.shared.plan
    }

    /// The tokens of `text`, as [`Session::complete`] reads it: after a BOS if the model wants one, and with control
    /// tokens that are spelt out turned into those tokens.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.shared.text.tokenizer.encode(text, Encode { add_bos: true, parse_special: true })
    }

    /// What a token shows, which may be part of a character. A control token, or an unknown one, shows nothing.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.shared.text.tokenizer.token_bytes(token)
    }

    /// Starts a conversation.
    pub fn session(&self) -> Result<Session> {
        Ok(Session::new(self.clone()))
    }

    /// The sampling that the model's files recommend, over the defaults: a start for settings of your own.
    pub fn sampling(&self) -> Sampling {
        self.shared.text.sampling.clone()
    }

    /// What the tokens that were decoded since the last call ran and read, in all sessions.
    ///
    /// It waits while the model computes, so call it between the events of a reply, on that thread.
    pub fn activity(&self) -> Activity {
        Activity::new(self.shared.network().take_traffic())
    }

    /// Fails with [`Error::Device`](crate::Error::Device) once the GPU is lost. It waits while the model computes.
    pub fn check_device(&self) -> Result<()> {
        self.shared.compute(|network| network.check_device())
    }
}

impl Shared {
    /// Waits for the model's turn, and runs `work`.
    pub(super) fn compute<T>(&self, work: impl FnOnce(&mut Network) -> Result<T>) -> Result<T> {
        let mut network = self.network();
        match &self.borrowed {
            Some(device) => device.catching_errors(|| work(&mut network)),
            None => work(&mut network),
        }
    }

    fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap_or_else(|poisoned| {
            // A progress callback that panics leaves the cache half written, but the weights whole.
            let mut network = poisoned.into_inner();
            network.rewind(0);
            self.network.clear_poison();
            network
        })
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Model").field("context", &self.shared.plan.context).finish_non_exhaustive()
    }
}
