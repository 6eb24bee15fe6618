//! Parsers for the values of flags. What they refuse is wrong usage, and is caught before any download or load.

use serde_json::Value;

type Parsed<T> = Result<T, String>;

/// Bytes, from `22GiB`, `512MiB`, `8g` or a bare number of GiB. `GB` and the like are powers of 1,000.
pub(super) fn size(text: &str) -> Parsed<u64> {
    let number = text.trim().trim_end_matches(|it: char| it.is_ascii_alphabetic());
    let unit = match text.trim()[number.len()..].to_ascii_lowercase().as_str() {
        "b" => Some(1_u64),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" | "" => Some(1 << 30),
        "t" | "tib" => Some(1 << 40),
        "kb" => Some(1_000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        "tb" => Some(1_000_000_000_000),
        _ => None,
    };
    let bytes = number.trim_end().parse::<f64>().ok().zip(unit).map(|(number, unit)| number * unit as f64);
    match bytes {
        Some(bytes) if (0.0..u64::MAX as f64).contains(&bytes) => Ok(bytes.round() as u64),
        _ => Err("give a size such as 22GiB, 512MiB or 8g; a bare number is GiB".into()),
    }
}

pub(super) fn share<T: From<f32> + std::str::FromStr + PartialOrd>(text: &str) -> Parsed<T> {
    let in_range = |value: &T| (T::from(0.0)..=T::from(1.0)).contains(value);
    text.parse().ok().filter(in_range).ok_or_else(|| "give a number between 0 and 1".into())
}

pub(super) fn finite(text: &str) -> Parsed<f32> {
    text.parse().ok().filter(|value: &f32| value.is_finite()).ok_or_else(|| "give a finite number".into())
}

pub(super) fn not_negative(text: &str) -> Parsed<f32> {
    finite(text).ok().filter(|value| *value >= 0.0).ok_or_else(|| "give a finite number, 0 or more".into())
}

pub(super) fn positive(text: &str) -> Parsed<f32> {
    finite(text).ok().filter(|value| *value > 0.0).ok_or_else(|| "give a finite number above 0".into())
}

pub(super) fn count<const LEAST: usize>(text: &str) -> Parsed<usize> {
    text.parse().ok().filter(|count| *count >= LEAST).ok_or_else(|| format!("give a whole number, {LEAST} or more"))
}

/// A number of tokens, in which `k` stands for 1,024.
pub(super) fn tokens(text: &str) -> Parsed<usize> {
    let (number, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |number| (number, 1024));
    let tokens = number.parse().ok().and_then(|number: usize| number.checked_mul(unit));
    tokens.ok_or_else(|| "give a whole number, such as 8192 or 8k".into())
}

/// A number of sequences. Each request that the server answers takes a thread, of which its runtime has 512.
pub(super) fn parallel(text: &str) -> Parsed<usize> {
    text.parse().ok().filter(|count| (1..=256).contains(count)).ok_or_else(|| "give a number from 1 to 256".into())
}

/// A whole number, or llama.cpp's -1 for none.
#[derive(Clone, Copy, Debug)]
pub(super) struct OrNone<T>(pub Option<T>);

pub(super) fn or_none<T: std::str::FromStr>(text: &str) -> Parsed<OrNone<T>> {
    match text {
        "-1" => Ok(OrNone(None)),
        _ => text.parse().map(|value| OrNone(Some(value))).map_err(|_| "give a whole number, or -1".into()),
    }
}

/// A browser sends a scheme and a host, and nothing after them.
pub(super) fn origin(text: &str) -> Parsed<String> {
    let origin = text.trim_end_matches('/');
    let is_sound = origin == "*" || origin.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*', ',']));
    if is_sound { Ok(origin.into()) } else { Err("give one origin, such as http://localhost:3000, or *".into()) }
}

pub(super) fn template_variable(text: &str) -> Parsed<(String, Value)> {
    let (key, json) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write it as KEY=JSON")?;
    let value = serde_json::from_str(json).map_err(|_| "the value is not JSON: put a string in double quotes")?;
    Ok((key.into(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        let sizes = [("22GiB", 22 << 30), ("512MiB", 512 << 20), ("8g", 8 << 30), ("1.5", 3 << 29), ("4 mib", 4 << 20)];
        for (text, bytes) in sizes.into_iter().chain([("2GB", 2_000_000_000), ("100B", 100), ("0", 0)]) {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_size_is_refused() {
        for text in ["", "GiB", "-1", "nan", "inf", "1e30", "8 gigs", "1,5g", "8é", "50%"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
