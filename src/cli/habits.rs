//! llama.cpp's flags that have several letters after one dash, which would be read as several flags.

use std::ffi::OsString;

use super::{Failure, Outcome};

/// Flags whose values may start with a dash.
const TEXT_FLAGS: [&str; 4] = ["-p", "--prompt", "--system", "--stop"];
const LAYER_FLAGS: [&str; 3] = ["-ngl", "--gpu-layers", "--n-gpu-layers"];

pub(super) fn translate(mut arguments: impl Iterator<Item = OsString>) -> Outcome<Vec<OsString>> {
    let mut translated = Vec::new();
    while let Some(argument) = arguments.next() {
        match argument.to_str().unwrap_or_default() {
            "-hf" => translated.push("--hf-repo".into()),
            "-md" => translated.push("--draft".into()),
            "--" => translated.extend([argument].into_iter().chain(&mut arguments)),
            flag if TEXT_FLAGS.contains(&flag) => translated.extend([argument].into_iter().chain(arguments.next())),
            flag if LAYER_FLAGS.contains(&flag.split('=').next().unwrap_or(flag)) => {
                return Err(Failure::Usage(format!(
                    "there is no {flag}, since Emberline fills the GPU by itself: leave it out, \
                     or give --vram-budget SIZE to take less, or --device cpu to take none"
                )));
            }
            _ => translated.push(argument),
        }
    }
    Ok(translated)
}

#[test]
fn a_flag_is_translated_and_a_text_that_looks_like_one_is_not() {
    let translate = |line: &str| translate(line.split(' ').map(Into::into)).map(|words| words.join(" ".as_ref()));
    assert_eq!(
        translate("run -hf a/b -p -hf --stop -ngl -- -hf").unwrap(),
        "run --hf-repo a/b -p -hf --stop -ngl -- -hf"
    );
    for line in ["run -ngl 99", "serve --n-gpu-layers=0"] {
        assert!(matches!(translate(line), Err(Failure::Usage(hint)) if hint.contains("--vram-budget")));
    }
}
