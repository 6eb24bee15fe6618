//! Stops slow work from another thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Result};

/// A switch that stops a download, a load or a reply, from any thread. Clones share it.
///
/// It cannot be switched back, so make a new one for each piece of work.
///
/// ```
/// use emberline::{Cancel, Error, Model};
///
/// let cancel = Cancel::new();
/// let builder = Model::builder("smollm2-360m").cancel(cancel.clone());
/// cancel.cancel();
/// assert!(matches!(builder.load(), Err(Error::Cancelled)));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// Makes one that is not yet cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes the work end soon with [`Error::Cancelled`]. This call does not wait for it.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether [`cancel`](Self::cancel) has been called on any clone.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// Clones are equal.
impl PartialEq for Cancel {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
