//! `emberline serve`

use std::io::{self, IsTerminal};
use std::net::TcpListener;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use serde_json::json;

use super::bars::Bars;
use super::loading::{LoadFlags, ModelName};
use super::replying::{Opened, ReplyFlags};
use super::{Failure, Outcome, output, stderr_queue, values};
use crate::format::at_hand::{self, LocalModel};
use crate::format::locate::Location;
use crate::server::{LoadedModel, Loader, Settings, Stamps, serve};

/// The longest timeout, in seconds.
const DAY: u64 = 24 * 60 * 60;

const EXAMPLES: &str = "\
With no MODEL, it offers smollm2-360m, which it downloads, and every model that has been downloaded before.
The flags for replies are defaults, which a request may change.

Examples:
  emberline serve model.gguf --vram-budget 22GiB -c 16384
  curl localhost:8080/v1/chat/completions --json '{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}'
  emberline serve qwen3-8b smollm2-360m --idle-unload 300
  EMBERLINE_API_KEY=secret emberline serve qwen3-8b --host 0.0.0.0 --port 9000";

#[derive(Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    /// More models to offer. A request that names one has it loaded in place of the last
    #[arg(value_name = "MORE")]
    more: Vec<PathBuf>,

    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 is any that is free
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,

    /// Refuse requests that lack `Authorization: Bearer KEY` or `x-api-key: KEY`
    #[arg(long, value_name = "KEY", env = "EMBERLINE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// What clients are told the first model is called [default: its name, or its file's]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    alias: Option<String>,

    /// Let web pages from this origin, such as http://localhost:3000, call the server; * is any; may be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = values::origin)]
    cors_origin: Vec<String>,

    /// The largest body of a request
    #[arg(long, value_name = "SIZE", default_value = "8MiB", value_parser = values::size)]
    max_body: u64,

    /// The most replies that are written at once; they share the context's pages [default: 8]
    #[arg(long, value_name = "N", value_parser = values::parallel)]
    parallel: Option<usize>,

    /// The most requests that may wait beside those
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = values::count::<0>)]
    max_queue: usize,

    /// Close a connection that sends no request, or pauses in one, for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=DAY))]
    idle_timeout: u64,

    /// How long replies may go on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u64).range(0..=DAY))]
    shutdown_timeout: u64,

    /// Free the model's memory once no request has used it for this long; the next request loads it again
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    idle_unload: Option<u64>,

    /// Compute every prompt whole, so that no reply depends on the requests before it
    #[arg(long)]
    no_prefix_reuse: bool,

    #[command(flatten)]
    reply: ReplyFlags,

    #[command(flatten)]
    load: LoadFlags,
}

impl Arguments {
    pub(super) fn run(mut self, json: bool) -> Outcome {
        self.load.replies = self.parallel;
        // Not clap's check, whose message would quote the key.
        if self.api_key.as_ref().is_some_and(|key| key.is_empty() || !key.bytes().all(|it| it.is_ascii_graphic())) {
            return Err(Failure::Usage("the API key must be one or more ASCII characters, with no spaces".into()));
        }
        // Before the load, so that a port in use is found at once. Clients that connect meanwhile wait.
        let refused = |error| {
            Failure::Other(format!("cannot listen on {} port {}: {error}: see --host and --port", self.host, self.port))
        };
        let listener = TcpListener::bind((self.host.trim_matches(['[', ']']), self.port)).map_err(refused)?;
        let address = listener.local_addr().map_err(refused)?;

        map_large_allocations();
        // A terminal is left to the progress bars until the model is loaded.
        if !io::stderr().is_terminal() {
            stderr_queue::start();
        }
        let given: Vec<_> =
            [self.model.or_default()].into_iter().chain(self.more.iter().map(PathBuf::as_path)).collect();
        let mut names = self.names(&given)?;
        // All are downloaded and checked now, so that no request starts a download or finds a model that cannot run.
        let mut locations = given.iter().map(|model| self.locate(model)).collect::<Outcome<Vec<_>>>()?;
        for Location::Gguf(path) | Location::Folder(path) in &locations[1..] {
            Opened::at(path, &self.reply, &self.load, &Bars::default())?;
        }
        if self.model.given().is_none() {
            for LocalModel { name, mut location, .. } in at_hand::models() {
                let path = make_absolute(&mut location)?;
                // The cache is shared with other programs, whose models need not run here.
                let runs = Opened::at(path, &self.reply, &self.load, &Bars::default()).is_ok();
                if runs && !names.contains(&name) {
                    names.push(name);
                    locations.push(location);
                }
            }
        }
        let model = self.load(&locations[0])?;
        stderr_queue::start();

        let settings = Settings {
            names,
            idle_unload: self.idle_unload.map(Duration::from_secs),
            api_key: self.api_key.clone(),
            cors_origins: self.cors_origin.clone(),
            max_body_bytes: usize::try_from(self.max_body).unwrap_or(usize::MAX),
            parallel: self.parallel.unwrap_or(8),
            max_queue: self.max_queue,
            reuses_prefixes: !self.no_prefix_reuse,
            idle_timeout: Duration::from_secs(self.idle_timeout),
            shutdown_timeout: Duration::from_secs(self.shutdown_timeout),
            log: |line| output::say(line),
        };
        if !address.ip().is_loopback() && self.api_key.is_none() {
            output::say("note: whoever can reach this machine can use the model: set --api-key");
        }
        output::say(format_args!(
            "serving {} at http://{address}/v1, with a chat at http://{address}/",
            settings.names.join(", ")
        ));
        if json {
            output::print_json(&json!({"url": format!("http://{address}/v1"), "model": settings.names[0]}))?;
        }
        let loader: Loader = Box::new(move |index| {
            self.load(&locations[index]).map_err(|failure| match failure {
                Failure::Usage(message) | Failure::Other(message) => message,
                Failure::OutputClosed => unreachable!("a load prints no result"),
            })
        });
        serve(listener, model, loader, settings).map_err(|error| Failure::Other(format!("the server failed: {error}")))
    }

    fn names(&self, given: &[&Path]) -> Outcome<Vec<String>> {
        let mut names = Vec::new();
        for model in given {
            let name = self.alias.clone().filter(|_| names.is_empty()).unwrap_or_else(|| public_name(model));
            if names.contains(&name) {
                return Err(Failure::Usage(format!(
                    "two models are called {name:?}: rename one, or link to it by another name"
                )));
            }
            names.push(name);
        }
        Ok(names)
    }

    fn locate(&self, model: &Path) -> Outcome<Location> {
        let mut location = self.reply.drafting.request(self.load.quant, &Bars::default()).fetch(model)?;
        make_absolute(&mut location)?;
        Ok(location)
    }

    fn load(&self, location: &Location) -> Outcome<LoadedModel> {
        let (Location::Gguf(path) | Location::Folder(path)) = location;
        let (stamps, bars) = (Stamps::of(location), Bars::default());
        let opened = Opened::at(path, &self.reply, &self.load, &bars)?;
        if opened.text.template.is_none() {
            output::say("note: the model has no chat template, so chats need --chat-template-file");
        }
        let defaults = opened.options.clone();
        let model = opened.load(&self.load, 0, &bars, Arc::new(|_| {}))?;
        Ok(LoadedModel::new(model, defaults, stamps)?)
    }
}

/// An absolute path is never taken for a name on the hub while its file is missing.
fn make_absolute(location: &mut Location) -> Outcome<&Path> {
    let (Location::Gguf(path) | Location::Folder(path)) = location;
    *path = path::absolute(&path).map_err(|error| Failure::in_file(path, error))?;
    Ok(path)
}

/// Once it has freed a large block, glibc takes such blocks from a heap of the asking thread, and keeps them there. A
/// model's pages would then outlast the model. With a fixed threshold each is a mapping, which the system gets back.
#[allow(unsafe_code)]
fn map_large_allocations() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::c_int;
        const M_MMAP_THRESHOLD: c_int = -3;
        // SAFETY: this is the function's signature, and it refuses a value that is out of range.
        unsafe extern "C" {
            safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        }
        mallopt(M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Clients need not know where a file lies.
fn public_name(model: &Path) -> String {
    let file = model.file_name().filter(|_| model.exists());
    file.unwrap_or(model.as_os_str()).to_string_lossy().into_owned()
}
