//! `/set`: the settings of the replies that follow.

use crate::ReplyOptions;
use crate::cli::values::{self, OrNone};
use crate::cli::{Failure, Outcome};

pub(super) fn describe(options: &ReplyOptions) -> String {
    let sampling = options.sampling.clone().unwrap_or_default();
    let or_none = |value: Option<String>| value.unwrap_or_else(|| "-1".into());
    let settings = [
        ("temperature", sampling.temperature.to_string()),
        ("top-k", sampling.top_k.to_string()),
        ("top-p", sampling.top_p.to_string()),
        ("min-p", sampling.min_p.to_string()),
        ("repeat-penalty", sampling.repeat_penalty.to_string()),
        ("presence-penalty", sampling.presence_penalty.to_string()),
        ("frequency-penalty", sampling.frequency_penalty.to_string()),
        ("seed", or_none(sampling.seed.map(|seed| seed.to_string()))),
        ("n-predict", or_none(options.max_tokens.map(|tokens| tokens.to_string()))),
        ("think", options.think.map_or_else(|| "as the template or --think has it".into(), |think| think.to_string())),
    ];
    settings.map(|(name, value)| format!("{name:19}{value}")).join("\n")
}

/// The `assignment` is a name and a value. Ollama's `parameter` before the name, and its underscores, are understood.
pub(super) fn set(options: &mut ReplyOptions, assignment: &str) -> Outcome {
    let words: Vec<_> = assignment.split([' ', '\t', '=']).filter(|word| !word.is_empty()).collect();
    let (["parameter", name, value] | [name, value]) = words[..] else {
        return Err(Failure::Usage("give a name and a value, as in /set temperature 0.2".into()));
    };
    assign(options, &name.replace('_', "-"), value).map_err(|reason| Failure::Usage(format!("/set {name}: {reason}")))
}

fn assign(options: &mut ReplyOptions, name: &str, value: &str) -> Result<(), String> {
    let sampling = options.sampling.get_or_insert_default();
    match name {
        "temperature" | "temp" => sampling.temperature = values::not_negative(value)?,
        "top-k" => sampling.top_k = values::count::<0>(value)?,
        "top-p" => sampling.top_p = values::share(value)?,
        "min-p" => sampling.min_p = values::share(value)?,
        "repeat-penalty" => sampling.repeat_penalty = values::positive(value)?,
        "presence-penalty" => sampling.presence_penalty = values::finite(value)?,
        "frequency-penalty" => sampling.frequency_penalty = values::finite(value)?,
        "seed" => OrNone(sampling.seed) = values::or_none(value)?,
        "n-predict" | "num-predict" | "n" => OrNone(options.max_tokens) = values::or_none(value)?,
        "think" if matches!(value, "on" | "true") => options.think = Some(true),
        "think" if matches!(value, "off" | "false") => options.think = Some(false),
        "think" => return Err("give on or off".into()),
        _ => return Err("there is no such setting: /set lists them".into()),
    }
    Ok(())
}
