//! Moves a session's tokens and cached pages to a file and back.
//!
//! Only whole pages are saved, since the rest of a page may hold what another session left there. A recurrent
//! state is seldom saved at the end of a page, and pages are of no use without one. So such a model saves only its tokens.

use std::path::Path;

use super::history::History;
use super::loaded::Loaded;
use super::step::{Engine, check_tokens};
use crate::Result;
use crate::format::session::{Header, Reader, Writer};
use crate::kv::{OpenSequence, Prefix, Scope, Token};
use crate::plan::{PAGE_TOKENS, POOLS};

pub(super) fn save(model: &Loaded, history: &History, path: &Path) -> Result<()> {
    model.scheduler.inspect(|engine| {
        if engine.cache.is_recurrent() {
            return write(engine, model.fingerprint, history, None, path);
        }
        let (scope, tokens) = (engine.cache_scope(history.scope(), history.tokens().len()), history.tokens());
        // The last token of a reply has not been computed, and that of any text is computed again.
        let most = history.owned().saturating_sub(1) / PAGE_TOKENS * PAGE_TOKENS;
        let mut pages = engine.cache.open(Prefix { scope, tokens, trusted: most, most });
        if let Some(open) = pages.take_if(|open| !open.length().is_multiple_of(PAGE_TOKENS)) {
            let most = open.length() / PAGE_TOKENS * PAGE_TOKENS;
            engine.cache.close(open);
            pages = engine.cache.open(Prefix { scope, tokens, trusted: 0, most });
        }
        let written = write(engine, model.fingerprint, history, pages.as_ref(), path);
        if let Some(pages) = pages {
            engine.cache.close(pages);
        }
        written
    })
}

fn write(engine: &mut Engine, model: u32, history: &History, pages: Option<&OpenSequence>, path: &Path) -> Result<()> {
    engine.carry_out_transfers()?;
    let end_page = pages.map_or(0, |pages| pages.length() / PAGE_TOKENS);
    let header = Header {
        model,
        tokens: history.ids().to_vec(),
        sketched: (0..history.ids().len()).filter(|&index| history.tokens()[index].is_sketched).collect(),
        cache: engine.cache_settings(),
        end_page,
        first_pages: engine.cache.first_needed(end_page * PAGE_TOKENS).to_vec(),
    };
    let (mut writer, mut bytes) = (Writer::create(path, &header)?, Vec::new());
    for page in 0..end_page {
        for (pool, table) in pages.iter().flat_map(|pages| pages.page_tables()).enumerate() {
            if page >= header.first_pages[pool] {
                engine.runner.read_page(pool, table[page], &mut bytes)?;
                writer.block(&bytes)?;
            }
        }
    }
    writer.finish()
}

pub(super) fn restore(model: &Loaded, path: &Path) -> Result<History> {
    let (mut reader, header) = Reader::open(path)?;
    if header.model != model.fingerprint {
        return Err(reader.refusal("this session belongs to another model: load the one that saved it"));
    } else if header.end_page > header.tokens.len() / PAGE_TOKENS {
        return Err(reader.damaged());
    } else if !header.tokens.is_empty() {
        check_tokens(&header.tokens, 0, model.vocab_size, model.plan.context)?;
    }
    let mut tokens: Vec<_> = header.tokens.iter().map(|&id| Token::exact(id)).collect();
    for &index in &header.sketched {
        tokens.get_mut(index).ok_or_else(|| reader.damaged())?.is_sketched = model.has_sketches;
    }

    // No other session may take the file's word for what these tokens compute to.
    let scope = Scope::salted(&rand::random::<u128>().to_string());
    model.scheduler.inspect(|engine| {
        let scope = engine.cache_scope(scope, tokens.len());
        let first_pages = engine.cache.first_needed(header.end_page * PAGE_TOKENS);
        if engine.cache.is_recurrent() || header.cache != engine.cache_settings() || header.first_pages != first_pages {
            return Ok(());
        }
        let Some(mut pages) = engine.cache.open(Prefix { scope, tokens: &[], trusted: 0, most: 0 }) else {
            return Ok(());
        };
        let loaded = read_pages(engine, &mut reader, &mut pages, &tokens[..header.end_page * PAGE_TOKENS], first_pages);
        engine.cache.drop_behind_windows(&pages);
        engine.cache.close(pages);
        if !matches!(loaded, Ok(true)) {
            engine.cache.forget(scope);
        }
        loaded.map(drop)
    })?;

    let mut history = History::new(scope);
    for token in tokens {
        history.push(token);
    }
    history.mark_computed();
    Ok(history)
}

/// Returns false if other sessions hold too many pages.
fn read_pages(
    engine: &mut Engine,
    reader: &mut Reader,
    pages: &mut OpenSequence,
    tokens: &[Token],
    first_pages: [usize; POOLS],
) -> Result<bool> {
    let (mut bytes, mut page_bytes) = (Vec::new(), [None; POOLS]);
    for (page, tokens) in tokens.chunks(PAGE_TOKENS).enumerate() {
        if !engine.cache.reserve(pages, PAGE_TOKENS) {
            return Ok(false);
        }
        engine.carry_out_transfers()?;
        for pool in (0..POOLS).filter(|&pool| page >= first_pages[pool]) {
            let place = pages.page_tables()[pool][page];
            // Only the back end knows the exact size of its pages. The plan has an upper bound.
            if page_bytes[pool].is_none() {
                engine.runner.read_page(pool, place, &mut bytes)?;
                page_bytes[pool] = Some(bytes.len());
            }
            reader.block(&mut bytes)?;
            if Some(bytes.len()) != page_bytes[pool] {
                return Err(reader.damaged());
            }
            engine.runner.write_page(pool, place, &bytes)?;
        }
        engine.cache.commit(pages, tokens);
    }
    Ok(true)
}
