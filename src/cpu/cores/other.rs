//! The cores of any other system, which are taken to be all alike.

use std::io;

use super::Processor;

pub(super) fn allowed_processors() -> Option<Vec<Processor>> {
    None
}

pub(super) fn keep_this_thread_on(_processors: &[u32]) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
