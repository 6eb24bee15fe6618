//! `emberline chat`

mod conversation;
mod saved;
mod settings;
mod terminal;

use std::path::PathBuf;

use clap::Args;

use self::conversation::Conversation;
use self::terminal::Terminal;
use super::bars::Bars;
use super::loading::{LoadFlags, ModelName};
use super::replying::{Opened, ReplyFlags, Transcript};
use super::{Failure, Outcome, input, output};
use crate::{Error, Model, ReplyOptions, Session};

const EXAMPLES: &str = "\
With no MODEL, smollm2-360m is downloaded and used. /help lists the commands. Piped input is read a message a line.

Examples:
  emberline chat
  emberline chat model.gguf --vram-budget 8GiB -c 16384 --system \"Answer in French.\"";

const HELP: &str = "\
/clear       Forget the conversation
/regen       Write the last reply again
/read FILE   Put a file's text before the next message
/save FILE   Write the conversation to a file
/load FILE   Go on from a conversation that was saved
/system TEXT Change the instructions; with no text, show them; with \"\", drop them
/set NAME X  Change a setting, such as /set temperature 0.2; with no name, show them all
/help, /?    Show this
/exit        Leave, as Ctrl-D does
Ctrl-C stops a reply. End a line with \\ to go on in the next. Start a message with // for a plain /.";

#[derive(Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// Keep what is typed out of the history file
    #[arg(long)]
    no_history: bool,

    #[command(flatten)]
    reply: ReplyFlags,

    #[command(flatten)]
    load: LoadFlags,
}

#[derive(Debug, PartialEq, Eq)]
enum Input<'a> {
    Message(&'a str),
    Command(&'a str, &'a str),
}

struct Chat {
    model: Model,
    session: Session,
    options: ReplyOptions,
    conversation: Conversation,
    /// The text of the files that go before the next message.
    attached: String,
    terminal: Terminal,
    bars: Bars,
    json: bool,
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let bars = Bars::default();
        let opened = Opened::new(&self.model, &self.reply, &self.load, &bars)?;
        if opened.text.template.is_none() {
            return Err(Failure::Other("the model has no chat template: give one with --chat-template-file".into()));
        }
        let options = opened.options.clone();
        let model = opened.load(&self.load, 0, &bars, bars.on_progress())?;
        let (conversation, terminal) = (Conversation::new(self.system.clone()), Terminal::open(!self.no_history)?);
        if terminal.is_interactive() {
            output::say("Type a message, or /help. Ctrl-D leaves.");
        }
        let session = model.session()?;
        Chat { model, session, options, conversation, attached: String::new(), terminal, bars, json }.run()
    }
}

impl Chat {
    fn run(mut self) -> Outcome {
        while let Some(line) = self.terminal.read()? {
            let outcome = match parse(&line) {
                Input::Command("exit" | "quit", "") => break,
                Input::Command(name, argument) => self.command(name, argument),
                Input::Message(text) if text.trim().is_empty() && self.attached.is_empty() => Ok(()),
                Input::Message(text) => {
                    let question = std::mem::take(&mut self.attached) + text;
                    self.answer(self.conversation.asking(question.trim_end().into()))
                }
            };
            // A person can try something else, but a script must not go on as if all were well.
            match outcome {
                Err(Failure::Usage(message) | Failure::Other(message))
                    if self.terminal.is_interactive() && self.model.check_device().is_ok() =>
                {
                    output::say(format_args!("error: {message}"));
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn command(&mut self, name: &str, argument: &str) -> Outcome {
        match (name, argument) {
            ("help" | "?", "") => output::say(HELP),
            ("clear", "") => {
                self.conversation.clear();
                self.attached.clear();
                output::say("note: the conversation is forgotten");
            }
            ("regen", "") => {
                let nothing = || Failure::Usage("there is no reply to write again".into());
                let again = self.conversation.asking_again().ok_or_else(nothing)?;
                // The same seed would give the same reply.
                let seed = self.options.sampling.as_mut().and_then(|sampling| sampling.seed.as_mut());
                seed.into_iter().for_each(|seed| *seed = seed.wrapping_add(1));
                self.answer(again)?;
            }
            ("read" | "save" | "load", "") => return Err(Failure::Usage(format!("name the file, as in /{name} FILE"))),
            ("save", name) => {
                saved::save(&self.conversation, &path_of(name))?;
                output::say(format_args!("note: the conversation is saved in {name}"));
            }
            ("load", name) => {
                let mut loaded = saved::load(&path_of(name))?;
                loaded.system = loaded.system.or(self.conversation.system.take());
                self.conversation = loaded;
                self.attached.clear();
                output::say(format_args!("note: {} messages are loaded", self.conversation.messages().len()));
            }
            ("system", "") => {
                output::say(self.conversation.system.as_deref().unwrap_or("note: there are no instructions"))
            }
            ("system", text) => {
                self.conversation.system = (text != "\"\"").then(|| text.into());
                output::say("note: the instructions are changed, for the whole conversation");
            }
            ("set", "") => output::say(settings::describe(&self.options)),
            ("set", assignment) => settings::set(&mut self.options, assignment)?,
            ("read", name) => {
                let text = input::drop_last_newline(input::read_prompt_file(&path_of(name))?);
                input::check_length(&text, &self.model.text().tokenizer, self.model.plan().context)?;
                self.attached.extend([&text, "\n\n"]);
                output::say(format_args!("note: {} bytes of {name} will go before your next message", text.len()));
            }
            _ => return Err(Failure::Usage(format!("/{name} is no command, or takes no text: see /help"))),
        }
        Ok(())
    }

    /// `next` ends with a question, and replaces the conversation unless it comes to nothing.
    fn answer(&mut self, mut next: Conversation) -> Outcome {
        let context = self.model.plan().context;
        let (prompt, dropped) = next.fit(self.model.text(), &self.options, context)?;
        if dropped > 0 {
            let turns = if dropped == 1 { "turn was".into() } else { format!("{dropped} turns were") };
            output::say(format_args!("note: the context of {context} is full, so the oldest {turns} dropped"));
        }
        let watch = self.terminal.watch();
        let options = ReplyOptions { cancel: Some(watch.cancel.clone()), ..self.options.clone() };
        let (transcript, ending) = Transcript::of(self.session.reply(prompt, &options)?, &self.bars, self.json)?;
        drop(watch);

        let is_empty = transcript.text.is_empty() && transcript.reasoning.is_empty();
        if ending.is_ok() || !is_empty {
            next.answer(&transcript.text, &transcript.reasoning);
            self.conversation = next;
        } else {
            self.conversation.remember_unanswered(&next);
        }
        match ending {
            Ok(ending) => transcript.report(ending, &self.session, &options, context, self.json)?,
            Err(Error::Cancelled) if is_empty => output::say("note: stopped before the reply; /regen asks again"),
            Err(Error::Cancelled) => output::say("note: stopped; the reply so far is kept"),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

/// A message may well start with a path, such as `/usr/bin`.
fn parse(line: &str) -> Input<'_> {
    let Some(rest) = line.strip_prefix('/') else { return Input::Message(line) };
    let (name, argument) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    if name == "?" || (!name.is_empty() && name.chars().all(char::is_alphabetic)) {
        Input::Command(name, argument.trim())
    } else {
        Input::Message(if rest.starts_with('/') { rest } else { line })
    }
}

/// No shell has been over it, and a terminal quotes a file that is dropped on it.
fn path_of(name: &str) -> PathBuf {
    let unquoted = ['"', '\''].into_iter().find_map(|quote| name.strip_prefix(quote)?.strip_suffix(quote));
    let name = unquoted.unwrap_or(name);
    name.strip_prefix("~/").and_then(|rest| Some(dirs::home_dir()?.join(rest))).unwrap_or_else(|| name.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slash_and_a_word_make_a_command() {
        assert_eq!(parse("/read  my notes.txt "), Input::Command("read", "my notes.txt"));
        assert_eq!(parse("//clear"), Input::Message("/clear"));
        for line in ["/usr/bin is full", "/", " /clear", "a /clear"] {
            assert_eq!(parse(line), Input::Message(line));
        }
    }
}
