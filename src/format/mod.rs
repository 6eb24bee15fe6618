//! File formats: containers, block formats and the hub.

pub(crate) mod block;
