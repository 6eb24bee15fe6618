//! Which of a repository's files a model needs.

use std::path::Path;

use crate::format::gguf::split::PartName;
use crate::format::locate::{HubModel, Location, Needs};
use crate::format::safetensors::{self, INDEX, SINGLE_FILE, is_plain_file_name};
use crate::{Error, Result};

const REQUIRED_FILES: [&str; 2] = ["config.json", "tokenizer.json"];
const OPTIONAL_FILES: [&str; 5] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
];

/// The folder of a PowerInfer model's firing counts.
const COUNTS: &str = "activation/";

/// Picks from a repository's `files`, and calls `obtain` to put each pick into `snapshot`.
/// Weights come last, so that a snapshot that has them has the rest.
pub(super) fn gather(
    model: &HubModel,
    needs: Needs,
    files: &[String],
    snapshot: &Path,
    obtain: impl Fn(&str) -> Result<()>,
) -> Result<Location> {
    let has = |wanted: &str| files.iter().any(|file| file == wanted);
    let lacks = |what: &str| Error::Download(format!("{}/{} has no {what}", model.owner, model.name));
    let ggufs: Vec<&str> = files.iter().map(String::as_str).filter(|file| starts_a_gguf_model(file)).collect();
    let has_safetensors = has(SINGLE_FILE) || has(INDEX);

    if model.quant.is_some() || !has_safetensors && !ggufs.is_empty() {
        let gguf = pick_gguf(model, &ggufs)?;
        if needs == Needs::Everything {
            let is_counts = |file: &&String| {
                file.strip_prefix(COUNTS).is_some_and(|name| is_plain_file_name(name) && name.ends_with(".pt"))
            };
            files.iter().filter(is_counts).try_for_each(|file| obtain(file))?;
            if let Some(first) = PartName::parse(gguf) {
                first.later_parts().try_for_each(|part| obtain(&part))?;
            }
        }
        obtain(gguf)?;
        return Ok(Location::Gguf(snapshot.join(gguf)));
    }

    if needs == Needs::Everything && !has_safetensors {
        return Err(lacks("weights as safetensors or GGUF: use a repository that has them"));
    }
    if let Some(file) = REQUIRED_FILES.into_iter().find(|file| !has(file)) {
        return Err(lacks(&format!("{file}: use a GGUF conversion of the model")));
    }
    REQUIRED_FILES.into_iter().chain(OPTIONAL_FILES).filter(|file| has(file)).try_for_each(&obtain)?;
    match needs {
        Needs::TokenizerOnly => {}
        Needs::Everything if has(SINGLE_FILE) => obtain(SINGLE_FILE)?,
        Needs::Everything => {
            obtain(INDEX)?;
            safetensors::shards(snapshot)?.iter().try_for_each(|shard| obtain(shard))?;
        }
    }
    Ok(Location::Folder(snapshot.into()))
}

/// Large models are often split, and kept in a folder for each quant.
fn starts_a_gguf_model(file: &str) -> bool {
    file.ends_with(".gguf")
        && file.split('/').all(is_plain_file_name)
        && PartName::parse(file).is_none_or(|part| part.number == 1)
}

/// A quant picks the file whose name ends with it, or the file of that very name.
fn pick_gguf<'a>(model: &HubModel, ggufs: &[&'a str]) -> Result<&'a str> {
    let is_wanted = |file: &&str| {
        let Some(quant) = &model.quant else { return true };
        let file = file.rsplit_once('/').map_or(*file, |(_, name)| name);
        let (file, quant) = (file.to_ascii_lowercase(), quant.to_ascii_lowercase());
        let stem = PartName::parse(&file).map_or(file.trim_end_matches(".gguf"), |part| part.stem);
        let stem = stem.trim_end_matches(".powerinfer");
        let ends_with_quant =
            stem.strip_suffix(&quant).is_some_and(|it| it.is_empty() || it.ends_with(['.', '-', '_']));
        file == quant || ends_with_quant
    };
    let repository = format!("{}/{}", model.owner, model.name);
    let (problem, choices) = match ggufs.iter().copied().filter(is_wanted).collect::<Vec<_>>() {
        wanted if wanted.len() == 1 => return Ok(wanted[0]),
        _ if ggufs.is_empty() => {
            return Err(Error::Download(format!("{repository} has no GGUF files: leave out the colon and the quant")));
        }
        wanted if wanted.is_empty() => ("no GGUF file of that quant", ggufs.join(", ")),
        wanted => ("several GGUF files that fit", wanted.join(", ")),
    };
    Err(Error::Download(format!("{repository} has {problem}: write {repository}:QUANT or :FILE for one of {choices}")))
}
