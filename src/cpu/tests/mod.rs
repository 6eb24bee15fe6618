//! The steps, on any number of threads, against plain references.

mod memory;
mod pool;
mod steps;
