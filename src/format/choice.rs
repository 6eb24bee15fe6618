//! Which of a repository's files a model needs.

use std::fs;
use std::path::Path;

use crate::format::gguf::split::PartName;
use crate::format::locate::{HubModel, Location, Needs};
use crate::format::safetensors::{self, INDEX, SINGLE_FILE, is_plain_file_name};
use crate::{Error, Result};

const CONFIG: &str = "config.json";
/// The forms that a tokenizer comes in, the best first.
const TOKENIZERS: [&[&str]; 3] = [&["tokenizer.json"], &["tokenizer.model"], &["vocab.json", "merges.txt"]];
const OPTIONAL_FILES: [&str; 6] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
];

/// The file that lists a folder's rotated weights. It is fetched so that such a model is refused.
pub(crate) const HADAMARD_MANIFEST: &str = "hadamard_packing.json";

/// What llama.cpp and Ollama take when no quant is named.
const USUAL_QUANT: &str = "Q4_K_M";

/// Ollama's tag for no quant in particular.
const ANY_QUANT: &str = "latest";

/// The folder of a PowerInfer model's firing counts.
pub(super) const COUNTS: &str = "activation/";

/// The first word in the name, or the folder, of a small model that drafts tokens for another.
const DRAFTERS: [&str; 4] = ["mtp", "dflash", "dspark", "eagle3"];

/// The large files of a model.
#[derive(Clone, Copy)]
pub(super) enum Weights<'a> {
    /// The names of a GGUF model's parts, in order.
    Gguf(&'a [String]),
    Safetensors(&'a [String]),
}

/// Picks from a repository's `files`, and calls `obtain` to put each pick into `snapshot`.
/// Weights come last, so that a snapshot that has them has the rest. `approve` is asked before any of them.
pub(super) fn gather(
    model: &HubModel,
    needs: Needs,
    files: &[String],
    snapshot: &Path,
    obtain: impl Fn(&str) -> Result<()>,
    approve: impl Fn(Weights) -> Result<()>,
) -> Result<Location> {
    let has = |wanted: &str| files.iter().any(|file| file == wanted);
    let lacks = |what: &str| Error::Download(format!("{}/{} has no {what}", model.owner, model.name));
    let ggufs = gguf_models(files);
    let side_files: Vec<_> =
        files.iter().map(String::as_str).filter(|file| starts_a_gguf(file) && is_side_file(file)).collect();
    let has_safetensors = has(SINGLE_FILE) || has(INDEX);

    if model.quant.is_some() || !has_safetensors && !ggufs.is_empty() {
        let gguf = pick_gguf(model, &ggufs, &side_files)?;
        let mut parts = vec![gguf.to_owned()];
        if needs == Needs::Everything {
            parts.extend(PartName::parse(gguf).iter().flat_map(PartName::later_parts));
        }
        if let Some(part) = parts.iter().find(|part| !has(part)) {
            return Err(lacks(&format!("{part}, which is a part of that model: use another quant")));
        }
        approve(Weights::Gguf(&parts))?;
        if needs == Needs::Everything {
            let is_counts = |file: &&String| {
                file.strip_prefix(COUNTS).is_some_and(|name| is_plain_file_name(name) && name.ends_with(".pt"))
            };
            for file in files.iter().filter(is_counts) {
                obtain(file)?;
            }
        }
        for part in &parts[1..] {
            obtain(part)?;
        }
        obtain(gguf)?;
        return Ok(Location::Gguf(snapshot.join(gguf)));
    }

    if needs == Needs::Everything && !has_safetensors {
        let skipped = skipped_note(&side_files);
        return Err(lacks(&format!("weights as safetensors or GGUF: use a repository that has them{skipped}")));
    }
    let tokenizer = TOKENIZERS.into_iter().find(|files| files.iter().all(|file| has(file))).unwrap_or(TOKENIZERS[0]);
    let required = [&[CONFIG], tokenizer].concat();
    if let Some(file) = required.iter().find(|file| !has(file)) {
        return Err(lacks(&format!("{file}: use a GGUF conversion of the model")));
    }
    for file in required.into_iter().chain(OPTIONAL_FILES).chain([HADAMARD_MANIFEST]).filter(|file| has(file)) {
        obtain(file)?;
    }
    if needs == Needs::Everything {
        let shards = if has(SINGLE_FILE) {
            vec![SINGLE_FILE.to_owned()]
        } else {
            obtain(INDEX)?;
            Vec::from_iter(safetensors::shards(snapshot)?)
        };
        approve(Weights::Safetensors(&shards))?;
        for shard in &shards {
            obtain(shard)?;
        }
    }
    Ok(Location::Folder(snapshot.into()))
}

/// As [`gather`], for files that must all be in the `snapshot` already.
pub(super) fn find(model: &HubModel, needs: Needs, files: &[String], snapshot: &Path) -> Result<Location> {
    let obtain = |file: &str| {
        let path = snapshot.join(file);
        path.metadata().map(drop).map_err(|error| Error::io(&path, error))
    };
    gather(model, needs, files, snapshot, obtain, |_| Ok(()))
}

/// The first file of each GGUF model.
pub(super) fn gguf_models(files: &[String]) -> Vec<&str> {
    files.iter().map(String::as_str).filter(|file| starts_a_gguf(file) && !is_side_file(file)).collect()
}

/// The `files` that could be the MTP head of the GGUF `model`: those whose names, after `mtp-`, begin as its does, and those
/// that name only a quant. The more they share, the earlier they come.
pub(crate) fn mtp_heads_for<'a>(model: &str, files: &'a [String]) -> Vec<&'a str> {
    let words = |file: &str| -> Vec<String> {
        let name = file.rsplit('/').next().unwrap_or(file).to_ascii_lowercase();
        name.trim_end_matches(".gguf").split('-').map(Into::into).collect()
    };
    if is_side_file(model) {
        return Vec::new();
    }
    let own = words(model);
    let mut heads = Vec::new();
    for file in files.iter().filter(|file| starts_a_gguf(file)) {
        let mut theirs = words(file);
        if theirs[0] == "mtp" {
            theirs.remove(0);
        } else if !file.to_ascii_lowercase().starts_with("mtp/") {
            continue;
        }
        let common = own.iter().zip(&theirs).take_while(|(own, theirs)| own == theirs).count();
        // The last word may be another quant's.
        if common + 1 >= theirs.len() {
            heads.push((std::cmp::Reverse(common), file.as_str()));
        }
    }
    heads.sort_unstable();
    heads.into_iter().map(|(_, file)| file).collect()
}

pub(super) fn is_weights(file: &str) -> bool {
    file.ends_with(".gguf") || file.ends_with(".safetensors")
}

/// Whether a file says how a folder's text is read and written, and nothing of its weights.
pub(super) fn is_about_text(file: &str) -> bool {
    OPTIONAL_FILES.contains(&file) || TOKENIZERS.iter().any(|files| files.contains(&file))
}

/// Relative paths with `/` between their parts, as the hub lists them.
pub(super) fn files_under(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_under(&entry.path()).into_iter().map(|file| format!("{name}/{file}")));
        } else {
            files.push(name);
        }
    }
    files
}

/// Large models are often split, and kept in a folder for each quant.
fn starts_a_gguf(file: &str) -> bool {
    file.ends_with(".gguf")
        && file.split('/').all(is_plain_file_name)
        && PartName::parse(file).is_none_or(|part| part.number == 1)
}

/// A vision projector, a drafter or an importance matrix. A whole model may mention the last two in its name.
fn is_side_file(file: &str) -> bool {
    let file = file.to_ascii_lowercase();
    let (folders, name) = file.rsplit_once('/').unwrap_or(("", &file));
    let first_word = name.split(['-', '_', '.']).take(1);
    let is_drafter = folders.split('/').chain(first_word).any(|word| DRAFTERS.contains(&word));
    is_drafter || file.contains("mmproj") || is_importance_matrix(&file)
}

/// `file` is in lower case. A model that was made with a matrix also names its own type of weights.
fn is_importance_matrix(file: &str) -> bool {
    let Some((_, after)) = file.rsplit_once("imatrix") else { return false };
    let names_type = |text: &str, stems: &[&str]| {
        let mut bits =
            text.split(['/', '-', '_', '.']).flat_map(|word| stems.iter().filter_map(|it| word.strip_prefix(it)));
        bits.any(|bits| bits.starts_with(|it: char| it.is_ascii_digit()))
    };
    // In `m-F16-imatrix.gguf`, the type is that of the model that the matrix was measured on.
    !names_type(file, &["q", "iq", "tq", "mxfp", "nvfp"]) && !names_type(after, &["f", "bf", "fp"])
}

/// The end of an error that says that no model was found.
fn skipped_note(side_files: &[&str]) -> String {
    if side_files.is_empty() {
        return String::new();
    }
    format!(" (skipped as side files, which :FILE overrules: {})", side_files.join(", "))
}

fn pick_gguf<'a>(model: &HubModel, ggufs: &[&'a str], side_files: &[&'a str]) -> Result<&'a str> {
    let repository = format!("{}/{}", model.owner, model.name);
    let quant = model.quant.as_deref().filter(|&quant| quant != ANY_QUANT);
    let is_named =
        |file: &&&str| file.rsplit('/').next().zip(quant).is_some_and(|(name, it)| name.eq_ignore_ascii_case(it));
    if let Some(file) = ggufs.iter().chain(side_files).find(is_named) {
        return Ok(file);
    }
    let skipped = skipped_note(side_files);
    let (problem, choices) = match (quant, fitting(ggufs, quant.unwrap_or(USUAL_QUANT))) {
        (_, fitting) if fitting.len() == 1 => return Ok(fitting[0]),
        (None, _) if ggufs.len() == 1 => return Ok(ggufs[0]),
        _ if ggufs.is_empty() => {
            let message = format!("{repository} has no GGUF model: leave out the colon and the quant{skipped}");
            return Err(Error::Download(message));
        }
        (None, _) => ("several GGUF files", ggufs.join(", ")),
        (_, fitting) if fitting.is_empty() => ("no GGUF file of that quant", ggufs.join(", ") + &skipped),
        (_, fitting) => ("several GGUF files that fit", fitting.join(", ")),
    };
    Err(Error::Download(format!("{repository} has {problem}: write {repository}:QUANT or :FILE for one of {choices}")))
}

/// The files whose paths have `quant` as a word, less any that only add words to another.
fn fitting<'a>(ggufs: &[&'a str], quant: &str) -> Vec<&'a str> {
    let wanted = words(quant);
    // An underscore may come before a quant, but after one it starts another quant's name: `Q4_0_4_8`.
    let fits = |words: &[String]| {
        let (run, suffix) = (wanted.join("-"), format!("_{}", wanted.join("-")));
        words.windows(wanted.len()).map(|window| window.join("-")).any(|found| found == run || found.ends_with(&suffix))
    };
    let stem = |file: &'a str| PartName::parse(file).map_or(file.trim_end_matches(".gguf"), |part| part.stem);
    let mut found: Vec<_> = ggufs.iter().map(|&file| (file, words(stem(file)))).filter(|it| fits(&it.1)).collect();
    // So `m-Q4_K_M` wins over `m-UD-Q4_K_M`, and of one model that is there both whole and split, either will do.
    found.sort_by_key(|(_, words)| words.len());
    let is_plainest = |plain: &[String]| found.iter().all(|(_, other)| plain.iter().all(|word| other.contains(word)));
    let count = if found.first().is_some_and(|(_, words)| is_plainest(words)) { 1 } else { found.len() };
    found[..count].iter().map(|&(file, _)| file).collect()
}

fn words(name: &str) -> Vec<String> {
    name.split(['/', '-', '.']).map(str::to_ascii_lowercase).collect()
}
