//! `Session::save` and `Model::restore_session`.

use std::fs;
use std::path::Path;

use emberline::{CacheType, Error, Model, ModelBuilder, Session};

use crate::gpu::has_lavapipe;
use crate::library::{finish, greedy};
use crate::support::*;

const TINY: &str = "tests/families/llama2/model.gguf";
const WITH_WINDOW: &str = "tests/families/mistral/model.gguf";
/// The session of `fed(TINY, 100)` on the CPU back end.
const VERSION_1: &str = "tests/saved/llama2.v1.session";

fn on(device: &str, model: &str) -> ModelBuilder {
    Model::builder(model).device(device).threads(2).context(if model == DENSE { 512 } else { 128 })
}

fn fed(model: &Model, tokens: u32) -> Session {
    let mut session = model.session().unwrap();
    session.feed(&(0..tokens).map(|index| 3 + index * 37 % 250).collect::<Vec<_>>()).unwrap();
    session
}

/// The tokens that the session holds after a short reply, and how many of them were found in the cache.
fn resumed(mut session: Session) -> (Vec<u32>, usize) {
    let (_, _, statistics) = finish(session.resume(&greedy(8).with_ignore_eos(true)).unwrap());
    (session.tokens().to_vec(), statistics.cached_tokens)
}

/// Saves a session of so many `tokens` under one load, and goes on from it under another.
fn moved(from: ModelBuilder, to: ModelBuilder, tokens: u32) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("document");
    fed(&from.load().unwrap(), tokens).save(&path).unwrap();
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    let model = to.load().unwrap();
    let (written, cached) = resumed(model.restore_session(&path).unwrap());
    let mut sessions = [model.restore_session(&path).unwrap(), fed(&model, tokens)];
    assert!(written.starts_with(sessions[1].tokens()));
    // From the same place the same kernels run, so the pages must give the same bits.
    let [restored, computed] = sessions.each_mut().map(|session| {
        session.rewind(cached);
        session.feed(&[7, 8, 9]).unwrap().to_vec()
    });
    assert!(restored == computed);
    cached
}

#[test]
fn a_restored_session_goes_on_as_the_saved_one_would_and_computes_only_its_last_page() {
    for device in ["cpu"].into_iter().chain(has_lavapipe().then_some("llvmpipe")) {
        for (model, cache_type, tokens, cached) in [
            (TINY, CacheType::F16, 100, 64),
            (TINY, CacheType::F16, 64, 0),
            (WITH_WINDOW, CacheType::F16, 100, 64),
            (DENSE, CacheType::Q8_0, 140, 128),
        ] {
            let builder = on(device, model).cache_type(cache_type);
            assert_eq!(moved(builder.clone(), builder, tokens), cached, "{model} on {device}");
        }
    }
}

#[test]
fn under_other_settings_the_tokens_are_kept_and_computed_again() {
    assert_eq!(moved(on("cpu", DENSE), on("cpu", DENSE).cache_type(CacheType::Q8_0), 140), 0);
}

#[test]
fn a_file_of_version_1_opens_whole() {
    let model = on("cpu", TINY).load().unwrap();
    let restored = resumed(model.restore_session(VERSION_1).unwrap());
    assert_eq!(restored, (resumed(fed(&model, 100)).0, 64));
}

#[test]
fn a_damaged_file_or_another_models_is_refused() {
    let refusal = |model: &Model, path: &Path| match model.restore_session(path) {
        Err(Error::InvalidInput(message)) => message,
        other => panic!("{:?}", other.map(drop)),
    };
    let (model, whole) = (on("cpu", TINY).load().unwrap(), fs::read(VERSION_1).unwrap());
    for place in [12, 22, 40, whole.len() / 2, whole.len() - 1] {
        let mut flipped = whole.clone();
        flipped[place] ^= 1;
        for bytes in [&flipped, &whole[..place]] {
            assert!(refusal(&model, file(bytes).path()).contains("damaged"), "at {place}");
        }
    }
    assert!(refusal(&model, file([&whole[..8], &[2], &whole[9..]].concat()).path()).contains("version 2"));
    assert!(refusal(&model, TINY.as_ref()).contains("not a saved session"));
    assert!(refusal(&on("cpu", WITH_WINDOW).load().unwrap(), VERSION_1.as_ref()).contains("another model"));
    let short = on("cpu", TINY).context(64).load().unwrap();
    assert!(matches!(short.restore_session(VERSION_1), Err(Error::ContextFull { .. })));
    // The pages of the refused files are all free again.
    assert_eq!(resumed(fed(&model, 119)).0.len(), 127);
}
