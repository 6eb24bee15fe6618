//! OpenAI's and Anthropic's APIs over HTTP, for one model at a time.

mod access;
mod api;
mod connection;
mod failure;
mod fields;
mod leases;
mod listener;
mod metrics;
mod model_slot;
mod page;
mod queue;
mod request_log;
mod routes;
mod stamps;
mod stream;
#[cfg(test)]
mod tests;
mod uploads;
mod worker;

use std::io;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::watch;

pub(crate) use self::api::read_messages;
use self::leases::Leases;
use self::metrics::Metrics;
use self::model_slot::ModelSlot;
pub(crate) use self::model_slot::{LoadedModel, Loader};
use self::queue::Queue;
pub(crate) use self::stamps::Stamps;
use self::uploads::Uploads;

/// How long the server's end waits for a computation that has been cancelled.
const CANCEL_WAIT: Duration = Duration::from_millis(500);

pub(crate) struct Settings {
    /// What clients call each model. A request that names none of them gets the first.
    pub names: Vec<String>,
    /// How long a model stays loaded while no request uses it, if not for ever.
    pub idle_unload: Option<Duration>,
    pub api_key: Option<String>,
    /// The web pages that may call the server; `*` is any.
    pub cors_origins: Vec<String>,
    pub max_body_bytes: usize,
    /// How many replies are written at once.
    pub parallel: usize,
    /// How many requests may wait beside those.
    pub max_queue: usize,
    pub reuses_prefixes: bool,
    /// How long a client may take over a request's headers, or pause in its body.
    pub idle_timeout: Duration,
    /// How long replies may go on once the process has been asked to end.
    pub shutdown_timeout: Duration,
    /// Takes a line of the log. It must never wait.
    pub log: fn(&str),
}

struct Server {
    settings: Settings,
    model: ModelSlot,
    leases: Leases,
    uploads: Uploads,
    queue: Queue,
    metrics: Metrics,
    /// Becomes true when the replies that are still unfinished must fail, because the process ends.
    is_ending: watch::Sender<bool>,
    is_on_loopback: bool,
    /// In seconds since 1970.
    started: i64,
}

/// Serves `model`, which is the first, and then what `loader` gives each time that another is needed. Returns once the
/// process has been asked to end.
pub(crate) fn serve(socket: TcpListener, model: LoadedModel, loader: Loader, settings: Settings) -> io::Result<()> {
    let server = Arc::new(Server {
        model: ModelSlot::new(model, settings.names.len(), loader, settings.log),
        leases: Leases::new(),
        uploads: Uploads::new(settings.max_body_bytes, settings.idle_timeout),
        queue: Queue::new(settings.parallel, settings.max_queue),
        metrics: Metrics::default(),
        is_ending: watch::Sender::new(false),
        is_on_loopback: socket.local_addr()?.ip().is_loopback(),
        started: now(),
        settings,
    });
    // This one thread only moves bytes. Parsing, computing and writing JSON are done on blocking threads.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if let Some(patience) = server.settings.idle_unload {
        runtime.spawn(server.clone().unload_when_idle(patience));
    }
    let outcome = runtime.block_on(listener::listen(socket, server));
    runtime.shutdown_timeout(CANCEL_WAIT);
    outcome
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// A panic in one request must not fail the others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
