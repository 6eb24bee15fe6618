//! Reads the settings of several residual streams, and the tensors of their hyper-connections.

use std::path::Path;

use super::checks::unsupported;
use super::config_json::ConfigJson;
use super::families::{Block, ConnectionPart, Role};
use super::gguf_keys::Keys;
use super::source::TensorSource;
use super::{Config, HyperConnection, StreamsSpec};
use crate::Result;
use crate::format::block::Format;

/// Far past any model.
const MAX_STREAMS: usize = 16;

pub(super) fn json_spec(json: &ConfigJson) -> Result<StreamsSpec> {
    checked(json.path, json.size("hc_count", Some(4))?, json.size("hc_lowrank", Some(320))?)
}

pub(super) fn gguf_spec(keys: &Keys) -> Result<StreamsSpec> {
    let (count, rank) = (keys.size("hyper_connection.count", None)?, keys.size("hyper_connection.low_rank", None)?);
    checked(keys.metadata.path(), count, rank)
}

fn checked(path: &Path, count: usize, rank: usize) -> Result<StreamsSpec> {
    if !(2..=MAX_STREAMS).contains(&count) {
        return Err(unsupported(path, format_args!("{count} residual streams (supported: 2 to {MAX_STREAMS})")));
    }
    Ok(StreamsSpec { count, rank })
}

/// The connections of a layer's two blocks, if the model has several streams. `format` is what matrices are quantised to
/// on load.
pub(super) fn of_layer(
    source: &mut TensorSource,
    config: &Config,
    layer: usize,
    format: Option<Format>,
) -> Result<Option<[HyperConnection; 2]>> {
    let Some(spec) = config.streams else { return Ok(None) };
    let reader = Reader { spec, width: config.streams_width(), layer, format };
    Ok(Some([reader.connection(source, Block::Mixer)?, reader.connection(source, Block::Ffn)?]))
}

/// As `of_layer`, for the output head.
pub(super) fn of_output(
    source: &mut TensorSource,
    config: &Config,
    format: Option<Format>,
) -> Result<Option<HyperConnection>> {
    let reader = config.streams.map(|spec| Reader { spec, width: config.streams_width(), layer: 0, format });
    reader.map(|reader| reader.connection(source, Block::Output)).transpose()
}

struct Reader {
    spec: StreamsSpec,
    /// The floats of all the streams.
    width: usize,
    layer: usize,
    format: Option<Format>,
}

impl Reader {
    fn connection(&self, source: &mut TensorSource, block: Block) -> Result<HyperConnection> {
        let Self { spec: StreamsSpec { count, rank }, width, layer, format } = *self;
        let role = |part| Role::Connection(block, part);
        let (down, inject) = if source.has(role(ConnectionPart::StackedDownInject), layer) {
            let stacked = role(ConnectionPart::StackedDownInject);
            let [down, inject] = source.take_stacked(stacked, layer, [rank, count], 1, width)?;
            (down, Some(inject))
        } else {
            let down = source.take(role(ConnectionPart::Down), layer, rank, width)?;
            let inject =
                (block != Block::Output).then(|| source.take(role(ConnectionPart::Inject), layer, count, width));
            (down, inject.transpose()?)
        };
        let (down, inject) = (down.quantised(format), inject.map(|inject| inject.quantised(format)));
        // Each format starts a shard of its own, and products write in pairs.
        if inject.as_ref().is_some_and(|inject| inject.format != down.format) && !rank.is_multiple_of(2) {
            return Err(unsupported(source.path, "a hyper-connection of odd rank whose matrices differ in type"));
        }
        let up = source.take(role(ConnectionPart::Up), layer, width, rank)?.quantised(format);
        Ok(HyperConnection { down, inject, up })
    }
}
