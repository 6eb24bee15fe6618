//! The CPU back end: a thread pool, scalar twins of every kernel, and SIMD kernels.
