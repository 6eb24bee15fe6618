//! Reads a head for multi-token prediction: one more layer, which guesses the token after the next.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::checks::unsupported;
use super::families::{Family, GGUF_FAMILIES, Role};
use super::layer_reader::LayerReader;
use super::source::TensorSource;
use super::{Config, LayerSpec, Matrix, MtpInput, Quantisation, Weights, streams_reader, tensor_names};
use crate::format::choice::mtp_heads_for;
use crate::format::gguf::Gguf;
use crate::format::tensor::Tensors;
use crate::{Error, Result};

/// The names of a head's own tensors in a GGUF, after its block's prefix, and in a folder.
const PROJECTION: [&str; 2] = ["nextn.eh_proj.weight", "mtp.fc.weight"];
const EMBEDDING_NORM: [&str; 2] = ["nextn.enorm.weight", "mtp.pre_fc_norm_embedding.weight"];
const HIDDEN_NORM: [&str; 2] = ["nextn.hnorm.weight", "mtp.pre_fc_norm_hidden.weight"];
const OUTPUT_NORM: [&str; 2] = ["nextn.shared_head_norm.weight", "mtp.norm.weight"];
/// The halves of the projection, which a folder keeps apart in a head with several streams. No GGUF does.
const EMBEDDING_PROJECTION: [&str; 2] = ["nextn.e_proj.weight", "mtp.fc_embedding.weight"];
const STREAM_PROJECTION: [&str; 2] = ["nextn.h_proj.weight", "mtp.fc_hidden.weight"];
const OWN: [[&str; 2]; 6] =
    [PROJECTION, EMBEDDING_NORM, HIDDEN_NORM, OUTPUT_NORM, EMBEDDING_PROJECTION, STREAM_PROJECTION];
/// The prefix of the tensors that merge a head's streams, and that of the model's own, in a GGUF and in a folder.
const GGUF_MIXER: [&str; 2] = ["nextn.hc_head_", "output_hc_"];
const FOLDER_MIXER: [&str; 2] = ["mtp.hyper_connection_mixer.", "model.hyper_connection_mixer."];
/// The names of a head's own tensors in a folder that keeps it as one more layer, after that layer's prefix.
const IN_LAST_LAYER: [(&str, &str); 4] = [
    ("eh_proj.weight", PROJECTION[0]),
    ("enorm.weight", EMBEDDING_NORM[0]),
    ("hnorm.weight", HIDDEN_NORM[0]),
    ("shared_head.norm.weight", OUTPUT_NORM[0]),
];
/// Copies of the model's embedding and output head, which a head may carry.
const COPIES: [&str; 4] =
    ["nextn.embed_tokens.weight", "nextn.shared_head_head.weight", "embed_tokens.weight", "shared_head.head.weight"];

/// Whether a tensor of this name, which the model itself does not use, is one that its head does.
pub(super) fn is_of_head(name: &str) -> bool {
    let is_own = OWN.as_flattened().iter().any(|own| name.ends_with(own));
    is_own || ["mtp.layers.0.", GGUF_MIXER[0], FOLDER_MIXER[0]].iter().any(|prefix| name.contains(prefix))
}

/// A head's tensors. Its layer's, and those that merge its streams, are named as in a model of one layer. Its own are named as in a
/// GGUF, with no prefix.
pub(super) struct HeadTensors<'a>(TensorSource<'a>);

impl<'a> HeadTensors<'a> {
    /// Those of the first block of a GGUF that has a head's projection, if any has.
    pub(super) fn in_gguf(source: &TensorSource<'a>) -> Option<Self> {
        let block_of =
            |name: &String| name.strip_prefix("blk.")?.strip_suffix(PROJECTION[0])?.strip_suffix('.')?.parse().ok();
        let block: usize = source.tensors.keys().filter_map(block_of).min()?;
        let prefix = format!("blk.{block}.");
        let renamed = source.tensors.iter().filter_map(|(name, tensor)| {
            let rest = name.strip_prefix(&prefix).filter(|rest| !COPIES.contains(rest))?;
            let is_own = rest.starts_with("nextn.");
            let name = if is_own { rest.replace(GGUF_MIXER[0], GGUF_MIXER[1]) } else { format!("blk.0.{rest}") };
            Some((name, tensor.clone()))
        });
        Some(Self(TensorSource { tensors: renamed.collect(), ..*source }))
    }

    /// Those of a folder whose model has so many `layers`, if it has a head.
    pub(super) fn in_folder(source: &TensorSource<'a>, layers: usize) -> Option<Self> {
        let (mut tensors, last_layer) = (Tensors::new(), format!("layers.{layers}."));
        for (name, tensor) in &source.tensors {
            let name = name.strip_prefix("model.").unwrap_or(name);
            if let Some(rest) = name.strip_prefix("mtp.layers.0.") {
                tensors.insert(format!("model.layers.0.{rest}"), tensor.clone());
            } else if let Some(rest) = name.strip_prefix(&last_layer).filter(|rest| !COPIES.contains(rest)) {
                let own = IN_LAST_LAYER.iter().find(|(stored, _)| *stored == rest);
                tensors.insert(own.map_or(format!("model.layers.0.{rest}"), |(_, own)| (*own).into()), tensor.clone());
            } else if name.starts_with(FOLDER_MIXER[0]) {
                tensors.insert(name.replace(FOLDER_MIXER[0], FOLDER_MIXER[1]), tensor.clone());
            } else if let Some(names) = OWN.iter().find(|it| it[1] == name) {
                tensors.insert(names[0].into(), tensor.clone());
            }
        }
        let is_head = tensors.contains_key(PROJECTION[0]) || tensors.contains_key(EMBEDDING_PROJECTION[0]);
        is_head
            .then(|| Self(TensorSource { tensors: tensor_names::as_published(tensors, source.family, 1), ..*source }))
    }

    /// A head that cannot run must not keep its `model` from running, so the error is kept as text.
    pub(super) fn read_or_explain(self, model: &Weights, quantisation: Quantisation) -> Result<Arc<Weights>, String> {
        self.read(model, quantisation).map(Arc::new).map_err(|error| error.to_string())
    }

    fn read(self, model: &Weights, quantisation: Quantisation) -> Result<Weights> {
        let (Self(mut source), format) = (self, quantisation.layer_format());
        let (width, streams_width) = (model.config.hidden_size, model.config.streams_width());
        let mut from_last = model.config.layers.iter().rev();
        let (Some(last), Some(attending)) = (model.config.layers.last(), from_last.find(|it| it.attention().is_some()))
        else {
            return Err(unsupported(source.path, "an MTP head for a model with no attention"));
        };
        let layers = vec![LayerSpec { ffn: last.ffn, ..*attending }];
        let config = Config { layers, ngrams: None, ..model.config.clone() };
        let (projection, stream_projection) = take_projections(&mut source, &config)?;
        let input = MtpInput {
            embedding_norm: source.take_named_norm(EMBEDDING_NORM[0], width)?.into(),
            hidden_norm: source.take_named_norm(HIDDEN_NORM[0], streams_width)?.into(),
            projection: projection.quantised(format),
            stream_projection: stream_projection.map(|matrix| matrix.quantised(format)),
        };
        let output_connection = streams_reader::of_output(&mut source, &config, format)?;
        let output_norm = if output_connection.is_some() {
            source.take_norm(Role::OutputNorm, 0, streams_width)?
        } else if source.tensors.contains_key(OUTPUT_NORM[0]) {
            source.take_named_norm(OUTPUT_NORM[0], width)?.into()
        } else {
            model.output_norm.clone()
        };
        let is_unlike_heads =
            [Role::Positions, Role::PostAttentionNorm, Role::MambaOutput].map(|it| source.family.has(it));
        if is_unlike_heads.contains(&true) || source.family.norm != super::Norm::Rms {
            return Err(unsupported(source.path, "an MTP head for a model of this family"));
        }
        let layer = LayerReader::new(&config, &source, format)?.read(&mut source, 0)?;
        source.finish()?;
        Ok(Weights {
            config,
            layers: vec![layer],
            output_norm,
            output_connection,
            mtp_input: Some(input),
            mtp: None,
            sketches: None,
            ngram_table: None,
            ..model.clone()
        })
    }
}

/// The `projection` and the `stream_projection` of an [`MtpInput`].
fn take_projections(source: &mut TensorSource, config: &Config) -> Result<(Matrix, Option<Matrix>)> {
    let width = config.hidden_size;
    if config.streams.is_some() && source.tensors.contains_key(EMBEDDING_PROJECTION[0]) {
        let of_embedding = source.take_named(EMBEDDING_PROJECTION[0], width, width)?;
        return Ok((of_embedding, Some(source.take_named(STREAM_PROJECTION[0], width, width)?)));
    }
    let whole = source.take_named(PROJECTION[0], width, 2 * width)?;
    if config.streams.is_none() {
        return Ok((whole, None));
    }
    match whole.halves() {
        Some([of_embedding, of_streams]) => Ok((of_embedding, Some(of_streams))),
        None => Err(unsupported(source.path, "an MTP head whose projection has blocks that span both of its inputs")),
    }
}

/// The head for a `model` in a GGUF of its own. `None` if that file is a whole model, or has no head.
pub(crate) fn open(path: &Path, model: &Weights) -> Result<Option<Weights>> {
    let gguf = Gguf::open(path)?;
    if gguf.tensors.keys().any(|name| name.starts_with("blk.0.")) {
        return Ok(None);
    }
    let Some(architecture) = gguf.metadata.string("general.architecture")? else { return Ok(None) };
    let family = Family::find(GGUF_FAMILIES, architecture, path)?;
    let Some(head) = HeadTensors::in_gguf(&TensorSource { path, family, tensors: gguf.tensors }) else {
        return Ok(None);
    };
    let head = head.read(model, Quantisation::None).map_err(|error| match error {
        Error::InvalidModel { reason, .. } => {
            Error::invalid_model(path, format!("it is another model's MTP head: {reason}"))
        }
        other => other,
    });
    head.map(Some)
}

/// The files beside a GGUF that could be its head, the likeliest first.
pub(crate) fn beside(model: &Path) -> Vec<PathBuf> {
    let folder = model.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut files = Vec::new();
    for (inside, prefix) in [(folder.to_owned(), ""), (folder.join("MTP"), "MTP/")] {
        let entries = std::fs::read_dir(inside).into_iter().flatten().flatten();
        files.extend(entries.map(|entry| format!("{prefix}{}", entry.file_name().to_string_lossy())));
    }
    let name = model.file_name().unwrap_or_default().to_string_lossy();
    mtp_heads_for(&name, &files).into_iter().map(|file| folder.join(file)).collect()
}
