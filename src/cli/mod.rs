//! The command line: one file a command. No other module prints.

mod bars;
mod batch;
mod bench;
mod chat;
mod check;
mod completions;
mod devices;
mod drafting;
mod eval;
mod failure;
mod habits;
mod input;
mod list;
mod loading;
mod output;
mod plan;
mod prepare;
#[cfg(feature = "hub")]
mod pull;
mod quants;
#[cfg(feature = "hub")]
mod remove;
mod replying;
mod report;
mod run;
mod serve;
mod show;
mod stderr_queue;
mod tasks;
mod template;
mod tokenize;
mod values;
mod verdict;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::failure::{Failure, Outcome};

const EXAMPLES: &str = "\
Examples:
  emberline run -p \"Why is the sky blue?\"
  emberline chat qwen3-8b
  emberline serve model.gguf --port 8080
  emberline plan model.gguf --vram-budget 8GiB
  emberline bench model.gguf --json

`emberline COMMAND --help` lists a command's flags. RUST_LOG=debug shows the log.";

/// Runs language models too large for the GPU, on any vendor's GPU.
#[derive(Parser)]
#[command(name = "emberline", version, after_help = EXAMPLES, max_term_width = 120)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,

    /// Print the result as one line of JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Stream a reply to a prompt
    Run(Box<run::Arguments>),
    /// Talk with a model in the terminal
    Chat(Box<chat::Arguments>),
    /// Answer OpenAI's and Anthropic's APIs over HTTP
    Serve(Box<serve::Arguments>),
    /// Download a model from the hub, or bring it up to date
    #[cfg(feature = "hub")]
    Pull(pull::Arguments),
    /// List the models on this machine, including Ollama's and LM Studio's
    #[command(visible_alias = "ls")]
    List(list::Arguments),
    /// Say what a model is and what it can do, without downloading its weights
    Show(show::Arguments),
    /// Delete a model from the Hugging Face cache
    #[cfg(feature = "hub")]
    Rm(remove::Arguments),
    /// Show what would go where, and the speed to expect, without loading weights
    Plan(plan::Arguments),
    /// Profile a model, fit what picks its neurons, and write a prepared file
    Prepare(prepare::Arguments),
    /// Time a prompt, then decoding one token at a time along a text
    Bench(bench::Arguments),
    /// Measure quality on a text or a task
    #[command(subcommand)]
    Eval(eval::Command),
    /// Print the tokens of a text
    Tokenize(tokenize::Arguments),
    /// Print the prompt that the chat template makes of a conversation
    Template(template::Arguments),
    /// List the adapters and the CPU back end, with their memory, features and lane speeds
    Devices(devices::Arguments),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Arguments),
    /// Run every kernel and lane on the GPU against known results
    Check(check::Arguments),
}

/// The whole of the `emberline` binary. It is no part of the library's interface.
#[doc(hidden)]
pub fn run_command_line() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("emberline=warn"))
        .target(env_logger::Target::Pipe(Box::new(stderr_queue::Stderr)))
        .format(write_log_line)
        .init();
    let CommandLine { command, json } = match habits::translate(std::env::args_os()) {
        Ok(arguments) => CommandLine::parse_from(arguments),
        Err(failure) => return failure.report(),
    };
    let outcome = match command {
        Command::Run(arguments) => arguments.run(json),
        Command::Chat(arguments) => arguments.run(json),
        Command::Serve(arguments) => arguments.run(json),
        Command::Completions(arguments) => arguments.run(json),
        #[cfg(feature = "hub")]
        Command::Pull(arguments) => arguments.run(json),
        Command::List(arguments) => arguments.run(json),
        Command::Show(arguments) => arguments.run(json),
        #[cfg(feature = "hub")]
        Command::Rm(arguments) => arguments.run(json),
        Command::Plan(arguments) => arguments.run(json),
        Command::Prepare(arguments) => arguments.run(json),
        Command::Bench(arguments) => arguments.run(json),
        Command::Eval(command) => command.run(json),
        Command::Tokenize(arguments) => arguments.run(json),
        Command::Template(arguments) => arguments.run(json),
        Command::Devices(arguments) => arguments.run(json),
        Command::Check(arguments) => arguments.run(json),
    };
    let status = outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS);
    stderr_queue::finish();
    status
}

/// Emberline's own warnings are for users. The rest of the log is for developers, and says where each line is from.
fn write_log_line(line: &mut impl Write, record: &log::Record) -> io::Result<()> {
    if record.level() == log::Level::Warn && record.target().starts_with("emberline") {
        writeln!(line, "warning: {}", record.args())
    } else {
        writeln!(line, "[{:<5} {}] {}", record.level(), record.target(), record.args())
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_command_has_flags_that_clash() {
        super::CommandLine::command().debug_assert();
    }
}
