//! Named tensors in mapped files, whichever container listed them.

use std::collections::BTreeMap;

use super::block::Format;
use super::map::Map;

/// A file's tensors by name.
pub(crate) type Tensors = BTreeMap<String, Tensor>;

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    /// Outermost first, so the length of a row comes last.
    pub shape: Vec<usize>,
    /// The format, or the name of a type that cannot be read. With a format, rows are whole blocks
    /// and the data lies inside the map.
    pub format: Result<Format, String>,
    pub map: Map,
    /// Where the data starts in the map.
    pub offset: usize,
    /// Bytes from one row to the next, if other data lies between them.
    pub row_stride: Option<usize>,
}
