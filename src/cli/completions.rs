//! `emberline completions`

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{CommandLine, Outcome, output};

const EXAMPLES: &str = "\
Examples:
  source <(emberline completions bash)
  emberline completions fish > ~/.config/fish/completions/emberline.fish";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Arguments {
    /// The shell to write the script for
    shell: Shell,
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut CommandLine::command(), "emberline", &mut script);
        let script = String::from_utf8_lossy(&script);
        if json { output::print_json(&serde_json::json!({"script": script})) } else { output::print(&script) }
    }
}
