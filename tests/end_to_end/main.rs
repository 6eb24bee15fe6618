//! The binary and the public API, on the yardstick's small models.

mod bad_input;
mod bench_and_plan;
mod classifiers;
mod embedding;
mod eval;
mod gpu;
mod library;
mod prepare;
mod run;
mod support;
mod tasks;
mod template;
mod tokenize;
