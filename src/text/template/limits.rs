//! What a template may cost. It comes from a model's file, so it may be damaged.

use crate::{Error, Result};

/// One unit of minijinja's fuel buys an instruction, or about this many bytes of strings and output.
pub(super) const BYTES_PER_FUEL: u64 = 64;

/// Bounds a render's time, and its memory to about 256 MiB.
pub(super) const FUEL: u64 = 4_000_000;

/// Millions of tokens, so past any context.
pub(super) const MAX_PROMPT_BYTES: usize = 16 << 20;

/// Several times the length of published templates.
pub(super) const MAX_SOURCE_BYTES: usize = 128 << 10;

/// Compiling burns no fuel, and takes time in the square of an expression's length.
pub(super) const MAX_TAG_BYTES: usize = 2048;

/// minijinja recurses for each link of a chain (`a.b.c`, `elif`) and each level of a value, and an overflow would abort
/// the process. Pages that are not reached cost only address space.
pub(super) const STACK_BYTES: usize = 256 << 20;

pub(super) fn check_source(source: &str) -> Result<()> {
    let fault = if source.len() > MAX_SOURCE_BYTES {
        format!("it is over {} KiB long", MAX_SOURCE_BYTES >> 10)
    } else if longest_tag(source) > MAX_TAG_BYTES {
        format!("one of its tags holds over {MAX_TAG_BYTES} bytes of code")
    } else {
        return Ok(());
    };
    Err(Error::Template(format!("{fault}: use another template, or a raw prompt")))
}

fn longest_tag(mut source: &str) -> usize {
    let mut longest = 0;
    while let Some((_, rest)) = source.split_once('{') {
        source = rest;
        if rest.starts_with('#') {
            source = rest.split_once("#}").map_or("", |(_, after)| after);
        } else if rest.starts_with(['{', '%']) {
            let (code_bytes, after) = measure_tag(rest);
            (longest, source) = (longest.max(code_bytes), after);
        }
    }
    longest
}

/// Takes what follows a tag's first brace. Returns the tag's length less strings and whitespace, and what follows it.
fn measure_tag(tag: &str) -> (usize, &str) {
    let (mut code_bytes, mut open_braces) = (0, 1);
    let mut characters = tag.chars();
    while open_braces > 0
        && let Some(character) = characters.next()
    {
        match character {
            '{' => open_braces += 1,
            '}' => open_braces -= 1,
            '"' | '\'' => {
                while let Some(inside) = characters.next().filter(|&inside| inside != character) {
                    if inside == '\\' {
                        characters.next();
                    }
                }
            }
            _ => {}
        }
        code_bytes += usize::from(!character.is_whitespace());
    }
    (code_bytes, characters.as_str())
}
