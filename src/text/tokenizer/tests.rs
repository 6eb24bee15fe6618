use serde_json::{Value, json};

use super::*;
use crate::format::gguf::testing::{Writer, open_bytes};
use crate::format::mutation::mutants;
use crate::text::testing::*;

const EVERYTHING: Encode = Encode { add_bos: true, parse_special: true };
const AWKWARD: &str = "  né 🦀\t<zz>\r\n\0 日本 <s> ab abc\u{FEFF} ";

/// `<unk>`, `<s>` and `</s>`, then `pieces` as (text, score) from id 3, then `<zz>` and the 256 bytes.
fn sentencepiece(pieces: &[(&str, f32)]) -> Writer {
    let mut all = vec![("<unk>".to_owned(), 0.0, 2), ("<s>".into(), 0.0, CONTROL), ("</s>".into(), 0.0, CONTROL)];
    all.extend(pieces.iter().map(|&(text, score)| (text.into(), score, NORMAL)));
    all.push(("<zz>".into(), 0.0, USER_DEFINED));
    all.extend((0..=255).map(|byte| (format!("<0x{byte:02X}>"), 0.0, 6)));
    let (texts, scores, kinds): (Vec<_>, Vec<_>, Vec<_>) = all.into_iter().collect();
    Writer::new()
        .string("tokenizer.ggml.model", "llama")
        .strings("tokenizer.ggml.tokens", &texts)
        .floats("tokenizer.ggml.scores", &scores)
        .integers("tokenizer.ggml.token_type", &kinds)
}

fn load(file: &Writer) -> Tokenizer {
    from_gguf(file).unwrap().tokenizer
}

/// The pieces of `text`, with bars between.
fn cuts(tokenizer: &Tokenizer, text: &str) -> String {
    plain(tokenizer, text).iter().map(|&token| decode(tokenizer, &[token])).collect::<Vec<_>>().join("|")
}

#[test]
fn a_user_defined_token_is_never_split() {
    for tokenizer in both_tokenizers() {
        assert_eq!(plain(&tokenizer, "a<zz>b"), [97, ZZ, 98]);
        assert_eq!(cuts(&tokenizer, "a<zz>b"), "a|<zz>|b");
    }
    let tokenizer = load(&sentencepiece(&[("▁a", 0.0), ("b", 0.0), ("▁b", 0.0)]));
    assert_eq!(cuts(&tokenizer, "a<zz>b"), " a|<zz>|b");
}

#[test]
fn sentencepiece_joins_the_best_score_first_and_then_the_leftmost() {
    for (ab, bc, expected) in [(-2.0, -1.0, "a|bc"), (-1.0, -2.0, "ab|c"), (-1.0, 3.0, "a|bc"), (-0.0, 0.0, "ab|c")] {
        let file = sentencepiece(&[("a", 0.0), ("b", 0.0), ("c", 0.0), ("ab", ab), ("bc", bc)]);
        assert_eq!(cuts(&load(&file.boolean("tokenizer.ggml.add_space_prefix", false)), "abc"), expected);
    }
}

#[test]
fn a_sentencepiece_piece_may_span_spaces() {
    let tokenizer = load(&sentencepiece(&[("▁", 0.0), ("a", 0.0), ("▁a", -2.0), ("▁▁", -1.0), ("▁a▁a", -3.0)]));
    assert_eq!(cuts(&tokenizer, "a a   a"), " a a|  | a");
}

#[test]
fn sentencepiece_starts_a_new_text_after_a_control_token() {
    let tokenizer = load(&sentencepiece(&[("▁a", 0.0)]));
    assert_eq!(tokenizer.encode("a</s>a", EVERYTHING).unwrap(), [1, 3, 2, 3]);
    assert_eq!(tokenizer.encode("", EVERYTHING).unwrap(), [1]);
}

#[test]
fn gemma_4_follows_its_merges_and_always_starts_with_a_bos() {
    let pieces = ["a", "b", "c", "ab", "bc", "abc", "▁", "▁a", "\n", "\n\n"].map(|text| (text, text.len() as f32));
    let file = sentencepiece(&pieces)
        .string("tokenizer.ggml.model", "gemma4")
        .strings("tokenizer.ggml.merges", &["\n \n", "b c", "▁ a", "a b"])
        .integer("tokenizer.ggml.bos_token_id", 1)
        .boolean("tokenizer.ggml.add_bos_token", false);
    let tokenizer = load(&file);
    assert_eq!(cuts(&tokenizer, "abc ab\n\n\nab"), "a|bc| a|b|\n\n|\n|ab");
    assert_eq!(tokenizer.encode("a</s>a", EVERYTHING).unwrap(), [1, 3, 2, 3]);
    assert_eq!(decode(&tokenizer, &plain(&tokenizer, AWKWARD)), AWKWARD);
    assert_refused(from_gguf(&file.without("tokenizer.ggml.merges")), "tokenizer.ggml.merges");
}

#[test]
fn gemma_3_puts_no_space_first_and_takes_runs_of_white_space_whole() {
    let texts = ["<unk>", "<s>", "</s>", "a", "▁", "▁a", "  ", "\n", "\n\n"];
    let kinds = [2, CONTROL, CONTROL, NORMAL, NORMAL, NORMAL, USER_DEFINED, USER_DEFINED, USER_DEFINED];
    let file = Writer::new()
        .string("tokenizer.ggml.model", "llama")
        .strings("tokenizer.ggml.tokens", &texts)
        .integers("tokenizer.ggml.token_type", &kinds)
        .boolean("tokenizer.ggml.add_space_prefix", false);
    assert_eq!(cuts(&load(&file), "a a  a\n\n\na"), "a| a|  |a|\n\n|\n|a");
}

#[test]
fn a_token_of_phi_3_takes_in_the_white_space_after_it() {
    let file = sentencepiece(&[("▁", 0.0), ("a", 0.0), ("▁a", 0.0), ("\n", 0.0)]);
    let encode =
        |family| load(&file.clone().string("general.architecture", family)).encode("<s>\n</s>\n a", EVERYTHING);
    assert_eq!(encode("phi3").unwrap(), [1, 3, 6, 2, 5]);
    assert_eq!(encode("llama").unwrap(), [1, 3, 6, 2, 3, 6, 5]);
}

#[test]
fn each_familys_turn_ends_at_its_own_tokens_although_its_file_names_none() {
    for (ends, others) in [
        (&["<eos>", "<turn|>", "<|tool_response>"][..], &["<|turn>", "<tool_call|>", "<channel|>"][..]),
        (&["<|return|>", "<|call|>"], &["<|end|>"]),
        (&["<|flush|>", "<|calls|>"], &["<|end|>"]),
        (&["<|end|>"], &["<|user|>"]),
        (&["<|eot|>"], &["<|eom|>"]),
        (&["<|user|>", "<|observation|>"], &["<|assistant|>"]),
        (&["[e~["], &["]~b]"]),
    ] {
        let added: Vec<_> = ends.iter().chain(others).map(|&text| (text, USER_DEFINED)).collect();
        let mut json = byte_level_json();
        for ((text, _), id) in added.iter().zip(ABC + 1..) {
            json["added_tokens"].as_array_mut().unwrap().push(added_token(id, text, false));
        }
        let expected: Vec<_> = [EOS, TURN_END].into_iter().chain((ABC + 1..).take(ends.len())).collect();
        for model in [from_gguf(&byte_level_gguf_with("gpt-2", &added)), from_json(&json)] {
            assert_eq!(model.unwrap().tokenizer.end_tokens(), expected, "{ends:?}");
        }
    }
}

#[test]
fn byte_level_follows_its_merges_unless_the_rule_takes_whole_words() {
    for tokenizer in both_tokenizers() {
        assert_eq!(plain(&tokenizer, "abc ab"), [97, BC, 32, AB]);
    }
    assert_eq!(plain(&load(&byte_level_gguf("llama-bpe")), "abc"), [ABC]);
}

#[test]
fn any_text_decodes_back() {
    for tokenizer in both_tokenizers() {
        assert_eq!(decode(&tokenizer, &plain(&tokenizer, AWKWARD)), AWKWARD);
    }
    let tokenizer = load(&sentencepiece(&[("▁", 0.0)]));
    assert!(tokenizer.adds_leading_space());
    assert_eq!(decode(&tokenizer, &plain(&tokenizer, AWKWARD)), format!(" {AWKWARD}"));
}

#[test]
fn a_sentencepiece_folder_reads_as_its_gguf_does() {
    let pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "<zz>"].map(String::from).into_iter();
    let vocabulary: Value = pieces.chain((0..=255).map(|byte| format!("<0x{byte:02X}>"))).zip(0..).collect();
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let folder = from_json(&json!({
        "added_tokens": [added_token(1, "<s>", true), added_token(2, "</s>", true)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        "post_processor": bos_processor(1),
        "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, strip]},
        "model": {"type": "BPE", "byte_fallback": true, "merges": ["▁ a"], "vocab": vocabulary},
    }));
    let (folder, gguf) = (folder.unwrap().tokenizer, load(&sentencepiece(&[("▁", 0.0), ("a", 0.0), ("▁a", -1.0)])));
    let text = "a  aé</s>a";
    assert_eq!(folder.encode(text, EVERYTHING).unwrap(), gguf.encode(text, EVERYTHING).unwrap());
    assert_eq!(plain(&folder, text), plain(&gguf, text));
    assert_eq!(decode(&folder, &plain(&folder, text)), " a  aé</s>a");
    assert!(folder.adds_leading_space());
}

#[test]
fn control_tokens_are_parsed_only_on_request_and_never_shown() {
    for tokenizer in both_tokenizers() {
        assert_eq!(tokenizer.encode("a</s>", EVERYTHING).unwrap(), [BOS, 97, EOS]);
        assert_eq!(cuts(&tokenizer, "</s><zz>"), "<|/|s|>|<zz>");
        assert_eq!(decode(&tokenizer, &[BOS, 97, TURN_END, u32::MAX]), "a");
    }
}

#[test]
fn a_bos_is_added_once_and_only_if_the_model_wants_one() {
    for tokenizer in both_tokenizers() {
        assert_eq!(tokenizer.encode("a", EVERYTHING).unwrap(), [BOS, 97]);
        assert_eq!(tokenizer.encode("<s>a", EVERYTHING).unwrap(), [BOS, 97]);
    }
    assert_eq!(load(&byte_level_gguf("llama-bpe")).bos(), Some(BOS));
    assert_eq!(load(&byte_level_gguf("llama-bpe").boolean("tokenizer.ggml.add_bos_token", false)).bos(), None);
    assert_eq!(load(&byte_level_gguf("qwen2")).bos(), None);
}

#[test]
fn an_end_of_turn_other_than_the_eos_ends_a_reply() {
    for tokenizer in both_tokenizers() {
        assert_eq!(tokenizer.end_tokens(), [EOS, TURN_END]);
    }
    let tokenizer = load(&byte_level_gguf("gpt-2").integer("tokenizer.ggml.eot_token_id", ZZ.into()));
    assert!(tokenizer.ends_reply(ZZ) && !tokenizer.ends_reply(TURN_START));
    assert!(load(&byte_level_gguf("gpt-2").integer("tokenizer.ggml.fim_sep_token_id", ZZ.into())).ends_reply(ZZ));
    assert!(load(&byte_level_gguf("gpt-2").integers("tokenizer.ggml.eos_token_ids", &[-1, 10])).ends_reply(10));
}

#[test]
fn a_file_that_names_no_rule_follows_its_vocabulary_or_is_refused() {
    use super::published::{Published, fingerprint};

    let file = byte_level_gguf("").without("tokenizer.ggml.pre").strings("tokenizer.ggml.merges", &["' a"]);
    let mut texts: Vec<String> = ALPHABET.map(String::from).into();
    texts.extend(["<s>", "</s>", "'a"].map(String::from));
    let file = file.strings("tokenizer.ggml.tokens", &texts).without("tokenizer.ggml.token_type");
    let of_family = |name| file.clone().string("general.architecture", name);
    for family in ["llama", "qwen2"] {
        assert_refused(from_gguf(&of_family(family)), "names no splitting rule (tokenizer.ggml.pre)");
    }
    assert_eq!(cuts(&load(&of_family("falcon")), "'a"), "'|a");

    let published = [Published { fingerprint: fingerprint(&["' a".into()]), rule: "llama-bpe", bos: Some("<s>") }];
    let encode = |file: Writer| {
        Tokenizer::from_gguf_knowing(&file.open().metadata, &published).unwrap().encode("'a", EVERYTHING).unwrap()
    };
    for unnamed in [
        of_family("llama"),
        of_family("falcon"),
        of_family("llama").without("tokenizer.ggml.bos_token_id"),
        of_family("llama").string("tokenizer.ggml.pre", "default"),
    ] {
        assert_eq!(encode(unnamed), [BOS, 258]);
    }
    assert_eq!(encode(of_family("llama").boolean("tokenizer.ggml.add_bos_token", false)), [258]);
    assert_eq!(encode(of_family("llama").string("tokenizer.ggml.pre", "falcon")), [39, 97]);
}

#[test]
fn a_faulty_gguf_tokenizer_is_refused_with_the_reason() {
    let sound = || byte_level_gguf("gpt-2");
    for (file, reason) in [
        (Writer::new(), "tokenizer.ggml.model"),
        (sound().string("tokenizer.ggml.model", "bert"), "\"bert\" is not supported"),
        (byte_level_gguf("novel"), "\"novel\""),
        (sound().without("tokenizer.ggml.merges"), "tokenizer.ggml.merges"),
        (sound().strings("tokenizer.ggml.merges", &["a b", "bc"]), "merge 1"),
        (sound().strings("tokenizer.ggml.tokens", &[""; 0]), "empty"),
        (sound().integers("tokenizer.ggml.token_type", &[1]), "1 items for 264 tokens"),
        (sound().integer("tokenizer.ggml.eos_token_id", 264), "only 264 tokens"),
        (sentencepiece(&[]).floats("tokenizer.ggml.scores", &[0.0]), "tokenizer.ggml.scores"),
        (sentencepiece(&[("a", f32::NAN)]), "not a number"),
    ] {
        assert_refused(from_gguf(&file), reason);
    }
}

#[test]
fn a_character_that_a_vocabulary_cannot_spell_is_not_lost_silently() {
    let mut texts = ALPHABET.map(String::from);
    (texts[4], texts[b'z' as usize]) = ("gap".into(), "hole".into());
    let file = byte_level_gguf("gpt-2").without("tokenizer.ggml.bos_token_id").without("tokenizer.ggml.eos_token_id");
    let tokenizer = load(&file.strings("tokenizer.ggml.tokens", &texts));
    assert_refused(tokenizer.encode("az", EVERYTHING), "no token for 'z'");
    // Sound vocabularies lack some control characters.
    assert_eq!(plain(&tokenizer, "a\u{4}"), [97]);
}

#[test]
fn a_faulty_tokenizer_json_is_refused_with_the_reason() {
    let long = "<|im_start|>";
    for (place, value, reason) in [
        ("/decoder", json!({"type": "WordPiece", "prefix": "##", "cleanup": true}), "decoder is not supported"),
        ("/decoder", json!(7), "its decoder"),
        ("/model/merges", json!([[long, long]]), "merge 0"),
        ("/model/merges", json!(["a b", "a z"]), "merge 1"),
        ("/model/vocab/abc", json!(4_000_000_000u32), "the id 4000000000"),
        ("/post_processor/special_tokens", json!({}), "\"<s>\""),
        ("/post_processor/special_tokens/<s>/ids", json!([1, 2]), "only one known BOS"),
        ("/post_processor/single/1/Sequence/id", json!("B"), "second text"),
    ] {
        let mut file = byte_level_json();
        *file.pointer_mut(place).unwrap() = value;
        assert_refused(from_json(&file), reason);
    }
}

#[test]
fn a_panic_in_the_tokenizers_library_becomes_an_error() {
    let mut file = byte_level_json();
    file["normalizer"] = json!({"type": "Precompiled", "precompiled_charsmap": "?"});
    assert_refused(from_json(&file), "tokenizer.json");
}

/// Some mutants must load and some must not, or the damage missed its mark.
fn assert_survives(loaded: impl Iterator<Item = Result<Tokenizer>>) {
    let (mut used, mut refused) = (0, 0);
    for tokenizer in loaded {
        match tokenizer.and_then(|tokenizer| Ok((tokenizer.encode(AWKWARD, EVERYTHING)?, tokenizer.len()))) {
            Ok((tokens, count)) => {
                assert!(tokens.iter().all(|&token| (token as usize) < count));
                used += 1;
            }
            Err(_) => refused += 1,
        }
    }
    assert!(used > 0 && refused > 0, "{used} used, {refused} refused");
}

#[test]
fn random_damage_never_causes_a_panic() {
    for (file, count) in [(sentencepiece(&[("▁", 0.0), ("ab", -1.0)]), 300), (byte_level_gguf("gpt-2"), 60)] {
        let sound = file.to_bytes();
        let load = |bytes: Vec<u8>| Tokenizer::from_gguf(&open_bytes(&bytes)?.metadata);
        assert_survives(mutants(&sound, sound.len(), count).map(load));
    }
    let sound = byte_level_json().to_string().into_bytes();
    let load = |bytes: Vec<u8>| Ok(from_files(&[("tokenizer.json", &bytes)])?.tokenizer);
    assert_survives(mutants(&sound, sound.len(), 200).map(load));
}
