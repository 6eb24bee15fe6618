//! Guessing ahead changes how many passes a reply takes, and nothing else.

use std::fs;

use emberline::{Cancel, Draft, Error, Event, Model, ModelBuilder, ReplyOptions, Sampling, Session, Statistics};
use serde_json::json;

use crate::library::{builder, complete, greedy};
use crate::support::*;

const DRAFTER: &str = "models/yardstick/draft.Q4_0.gguf";
/// It has a trained MTP head.
const HYBRID: &str = "models/yardstick/hybrid.Q4_K_M.gguf";
const HYBRID_MOE: &str = "models/yardstick/hybrid-moe.Q4_K_M.gguf";
const QWEN4: &str = "tests/families/qwen4/model.gguf";
const REPEATING: &str = "Question: Tom has 12 apples and 3 cats.\nQuestion: Tom has 12";

fn model(path: &str, draft: Draft) -> ModelBuilder {
    builder(path).threads(2).context(160).draft(draft)
}

fn drafter() -> Draft {
    Draft::Model(DRAFTER.into())
}

/// All that a caller learns of a reply but its statistics, and those.
fn reply(session: &mut Session, options: &ReplyOptions) -> (String, Statistics) {
    let mut reply = session.complete(REPEATING, options).unwrap();
    let mut events: Vec<_> = reply.by_ref().map(Result::unwrap).collect();
    let Some(Event::Done { reason, statistics, .. }) = events.pop() else { panic!("the reply has no end") };
    let logprobs = reply.take_logprobs();
    (format!("{events:?} {reason} {logprobs:?} {:?}", session.tokens()), statistics)
}

fn all_kinds_of_reply() -> Vec<ReplyOptions> {
    let mut all = vec![greedy(40); 6];
    let mut sampling = Sampling::default();
    (sampling.seed, sampling.repeat_penalty, sampling.presence_penalty) = (Some(5), 1.1, 0.2);
    all[1].sampling = Some(sampling);
    all[1].logprobs = Some(2);
    all[2].stop = vec!["cats".into()];
    all[3].json_schema = Some(json!({"type": "array", "items": {"type": "integer"}, "minItems": 6}).to_string());
    all[4].max_tokens = Some(3);
    // It fills the context.
    (all[5].max_tokens, all[5].ignore_eos) = (None, true);
    all
}

#[test]
fn every_source_writes_the_same_replies_in_fewer_passes() {
    let cases = [
        (DENSE, vec![(Draft::Lookup, None), (drafter(), Some(5)), (drafter(), Some(40)), (drafter(), None)]),
        (RELU, vec![(drafter(), Some(6))]),
        (HYBRID, vec![(Draft::Mtp, Some(4)), (Draft::Auto, None), (drafter(), Some(8))]),
        (HYBRID_MOE, vec![(Draft::Mtp, Some(3)), (Draft::Model(HYBRID.into()), Some(4))]),
    ];
    for (path, sources) in cases {
        let write = |builder: ModelBuilder| {
            let mut session = builder.load().unwrap().session().unwrap();
            all_kinds_of_reply().iter().map(|options| reply(&mut session, options)).collect::<(Vec<_>, Vec<_>)>()
        };
        let (expected, plain) = write(model(path, Draft::None));
        assert!(plain.iter().all(|it| it.passes == it.reply_tokens));
        for (draft, rows) in sources {
            let builder = model(path, draft.clone());
            let (found, statistics) = write(rows.into_iter().fold(builder, ModelBuilder::draft_rows));
            assert_eq!(found, expected, "{path} with {draft:?} in {rows:?} rows");
            let saved: usize = statistics.iter().map(|it| it.reply_tokens - it.passes).sum();
            // This drafter is as large as its model, so left to itself it does not guess.
            let is_idle = rows.is_none() && draft == drafter();
            assert!(is_idle || saved > 20, "{path} with {draft:?} in {rows:?} rows saves {saved} passes");
        }
    }
}

#[test]
fn qwen4_writes_the_same_reply_by_its_head_by_look_up_and_as_its_own_drafter() {
    let mut options = greedy(60);
    (options.logprobs, options.ignore_eos) = (Some(2), true);
    let write = |draft| {
        let mut session = model(QWEN4, draft).draft_rows(8).load().unwrap().session().unwrap();
        reply(&mut session, &options)
    };
    let [plain, by_head, looked_up, by_itself] =
        [Draft::None, Draft::Mtp, Draft::Lookup, Draft::Model(QWEN4.into())].map(write);
    assert_eq!([&by_head.0, &looked_up.0, &by_itself.0], [&plain.0; 3]);
    assert!(by_itself.1.passes < 40, "{} passes", by_itself.1.passes);
}

#[test]
fn a_tree_yields_more_than_a_short_one_and_an_mtp_head_is_often_right() {
    let passes = |path, draft, rows| {
        reply(&mut model(path, draft).draft_rows(rows).load().unwrap().session().unwrap(), &greedy(96)).1.passes
    };
    let [one, few, many] = [1, 3, 64].map(|rows| passes(DENSE, drafter(), rows));
    assert!(one == 96 && few < 60 && many < few * 2 / 3, "{one}, {few} and {many} passes");
    assert!(passes(HYBRID, Draft::Mtp, 4) < 60);
}

#[test]
fn tokens_that_were_never_handed_out_leave_no_trace() {
    for (path, draft) in [(DENSE, drafter()), (HYBRID, Draft::Mtp)] {
        let [plain, guessed] = [Draft::None, draft].map(|draft| {
            let mut session = model(path, draft).draft_rows(8).load().unwrap().session().unwrap();
            let (mut options, cancel) = (greedy(40), Cancel::new());
            options.cancel = Some(cancel.clone());
            let mut reply = session.complete(REPEATING, &options).unwrap();
            assert_eq!(reply.by_ref().take(3).count(), 3);
            cancel.cancel();
            assert!(matches!(reply.next(), Some(Err(Error::Cancelled))));
            let held = session.tokens().to_vec();
            (held, session.feed(&[70]).unwrap().to_vec())
        });
        assert_eq!(plain, guessed);
    }
}

#[test]
fn replies_that_guess_side_by_side_are_what_they_are_alone() {
    for (path, draft) in [(DENSE, drafter()), (HYBRID, Draft::Mtp), (QWEN4, Draft::Mtp)] {
        let write = |model: &Model, seed| {
            let (mut options, mut sampling) = (greedy(50), Sampling::default());
            sampling.seed = Some(seed);
            options.sampling = Some(sampling);
            reply(&mut model.session().unwrap(), &options).0
        };
        // The cache has too few pages for all of them.
        let [plain, guessing] =
            [Draft::None, draft].map(|draft| model(path, draft).context(256).draft_rows(4).load().unwrap());
        std::thread::scope(|scope| {
            let guessing = &guessing;
            for (seed, thread) in [1, 2, 3].map(|seed| (seed, scope.spawn(move || write(guessing, seed)))) {
                assert_eq!(thread.join().unwrap(), write(&plain, seed));
            }
        });
    }
}

#[test]
fn the_flags_choose_the_source_and_the_timings_count_the_passes() {
    let run = |flags: &str| on_cpu(&format!("run {DENSE} --raw --temp 0 -n 30 {flags}")).flag("-p", PROMPT);
    let [plain, guessed] = ["--draft none".into(), format!("-md {DRAFTER} --draft-rows 16")].map(|it| run(&it).json());
    assert_eq!(plain["tokens"], guessed["tokens"]);
    assert_eq!(plain["timings"]["passes"], 30);
    assert!(number(&guessed["timings"], "passes") < 15.0);
    let (_, said) = run(&format!("--draft {DRAFTER} --draft-rows 16")).exits(0);
    assert!(said.contains("guessing ahead by draft.Q4_0.gguf") && said.contains(" a pass"), "{said}");

    run("--draft-rows 129").fails(2, "--draft-rows");
    run("--draft mtp").fails(1, "no MTP head");
    run("--draft missing.gguf").fails(1, "missing.gguf");
    run("--draft tests/families/qwen3/model.gguf").fails(1, "another vocabulary: token 0 is");
}

#[test]
fn a_plan_counts_the_drafter_and_drops_one_that_does_not_fit() {
    let plan = |flags: &str| on_cpu(&format!("plan {DENSE} -c 64 {flags}")).json();
    let (alone, both) = (plan("--draft none"), plan(&format!("--draft {DRAFTER}")));
    assert_eq!(
        (&alone["draft"], &both["draft"], &plan("")["draft"]),
        (&json!([]), &json!(["draft.Q4_0.gguf"]), &json!(["lookup"]))
    );
    assert_eq!(number(&both, "host_bytes"), number(&alone, "host_bytes") + number(&both, "draft_bytes"));
    assert!(number(&both, "draft_bytes") > 2e6 && number(&both, "expected_tokens_per_second_with_draft") > 0.0);

    let tight = plan(&format!("--draft {DRAFTER} --ram-budget 3MiB"));
    assert_eq!((&tight["draft"], &tight["host_bytes"]), (&json!([]), &alone["host_bytes"]));
    assert!(tight["notes"].to_string().contains("no room for it"), "{tight}");
    assert_eq!(emberline(&format!("show {HYBRID}")).json()["mtp"], true);
}

#[test]
fn a_head_in_a_file_beside_its_model_is_found() {
    // Renaming tensors hides them: the head from the model's file, and the first layer from the head's.
    let renamed = |from: &[u8], to: &[u8]| {
        let mut bytes = fs::read(HYBRID).unwrap();
        for start in 0..bytes.len().min(200_000) {
            if bytes[start..].starts_with(from) {
                bytes[start..][..to.len()].copy_from_slice(to);
            }
        }
        bytes
    };
    let folder = tempfile::tempdir().unwrap();
    let [path, head] = ["m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"].map(|name| folder.path().join(name));
    fs::write(&path, renamed(b"nextn.eh_proj", b"nextn.no_proj")).unwrap();
    fs::write(folder.path().join("mtp-other-Q8_0.gguf"), renamed(b"blk.0.", b"old.0.")).unwrap();
    let load = |draft| builder(&path).context(160).draft(draft).draft_rows(4).load();
    assert!(matches!(load(Draft::Mtp), Err(Error::Unsupported(_))));

    fs::rename(folder.path().join("mtp-other-Q8_0.gguf"), &head).unwrap();
    let passes = |model: Model| reply(&mut model.session().unwrap(), &greedy(40)).1.passes;
    let expected = passes(model(HYBRID, Draft::Mtp).draft_rows(4).load().unwrap());
    assert_eq!([Draft::Mtp, Draft::Model(head)].map(|draft| passes(load(draft).unwrap())), [expected; 2]);
}

#[test]
fn the_next_turn_reuses_a_reply_that_ended_among_accepted_guesses() {
    for (path, draft) in [(DENSE, drafter()), (HYBRID, Draft::Mtp)] {
        let (plain, whole) = (model(path, Draft::None).load().unwrap(), greedy(24));
        let (text, ..) = complete(&plain, REPEATING, &whole);
        for end in (12..text.len()).step_by(5) {
            let mut options = whole.clone();
            options.stop = vec![text[end - 3..end].into()];
            let [plain, guessed] = [Draft::None, draft.clone()].map(|draft| {
                let model = model(path, draft).draft_rows(8).load().unwrap();
                let mut session = model.session().unwrap();
                reply(&mut session, &options);
                let next: Vec<u8> =
                    session.tokens().iter().flat_map(|&token| model.token_bytes(token)).copied().collect();
                let next = format!("{} So", String::from_utf8(next).unwrap().trim_start());
                complete(&model, &next, &greedy(1)).2.cached_tokens
            });
            assert_eq!(plain, guessed, "{path} stops at {:?}", options.stop);
        }
    }
}

#[test]
fn a_prepared_model_keeps_its_head_and_guesses_exactly_unless_it_is_told_to_skip() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("prepared.gguf");
    on_cpu("prepare tests/families/qwen35 --tokens 512").flag("-o", &path).exits(0);
    assert_eq!(emberline("show").arg(&path).json()["mtp"], true);
    let plan = |flags: &str| on_cpu(&format!("plan {flags}")).arg(&path).json();
    for source in ["mtp", "lookup"] {
        let (exact, skipping) = (plan(&format!("--draft {source}")), plan(&format!("--draft {source} --fetch 0.5")));
        assert_eq!((&exact["selector"], &exact["draft"]), (&json!("all"), &json!([source])));
        assert_eq!((&skipping["selector"], &skipping["draft"]), (&json!("sketch"), &json!([])));
        assert!(skipping["notes"].to_string().contains("since --fetch skips"), "{skipping}");
    }
    let run = |source| {
        on_cpu("run --raw --temp 0 -n 20 -p hello --exact --draft-rows 3").flag("--draft", source).arg(&path).json()
    };
    assert_eq!(run("mtp")["tokens"], run("none")["tokens"]);
}
