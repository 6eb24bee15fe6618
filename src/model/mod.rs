//! What a model is, whatever file it came from: its description, and its weights by role.

mod description;

pub(crate) use description::{Activation, Description};
