//! How a command can end early, and the exit status of each way.

use std::fmt::Display;
use std::path::Path;
use std::process::ExitCode;

use super::output;
use crate::Error;

pub(super) type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub(super) enum Failure {
    /// The command line is wrong.
    Usage(String),
    Other(String),
    /// Whoever reads standard output has had enough, as `head` does.
    OutputClosed,
}

impl Failure {
    /// A fault in what a file holds, which is not one of usage.
    pub(super) fn in_file(path: &Path, error: impl Display) -> Self {
        Self::Other(format!("{}: {error}", path.display()))
    }

    pub(super) fn report(self) -> ExitCode {
        let (status, message) = match self {
            Self::Usage(message) => (2, message),
            Self::Other(message) => (1, message),
            Self::OutputClosed => return ExitCode::SUCCESS,
        };
        output::say_error(message);
        ExitCode::from(status)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::InvalidInput(message) => Self::Usage(message),
            Error::ContextFull { .. } => Self::Other(format!("{error} with -c")),
            Error::Budget { memory: "RAM", .. } => Self::Other(format!(
                "{error}: see --ram-budget and -c. A dense model can run from disk only after `emberline prepare`"
            )),
            Error::Budget { .. } => Self::Other(format!("{error}: see --vram-budget and -c")),
            _ => Self::Other(error.to_string()),
        }
    }
}
