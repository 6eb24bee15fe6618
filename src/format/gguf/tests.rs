use super::metadata::kind;
use super::testing::{Value, Writer, open_bytes};
use super::*;

fn refusal(bytes: &[u8]) -> String {
    open_bytes(bytes).unwrap_err().to_string()
}

fn sample() -> Writer {
    Writer::new()
        .string("name", "é")
        .integer("small", 7)
        .integer("large", u64::MAX)
        .float("float", 0.5)
        .boolean("flag", true)
        .strings("strings", &["a", ""])
        .floats("floats", &[1.0, -2.0])
        .integers("integers", &[3, -4])
        .tensor("first", &[3], Format::F16, vec![1; 6])
        .tensor("second", &[2, 32], Format::Q4_0, vec![2; 36])
}

/// A file whose one key, `k`, has the given type and payload.
fn with_raw_value(id: u32, payload: &[u8]) -> Vec<u8> {
    let counts = [0u64, 1, 1].map(u64::to_le_bytes).concat();
    [b"GGUF\x02\0\0\0", &counts[..], b"k", &id.to_le_bytes(), payload].concat()
}

#[test]
fn reads_every_kind_of_value() {
    let metadata = sample().open().metadata;
    assert_eq!(metadata.string("name").unwrap(), Some("é"));
    assert_eq!(metadata.integer("small").unwrap(), Some(7));
    assert_eq!(metadata.integer("large").unwrap(), Some(u64::MAX));
    assert_eq!(metadata.float("float").unwrap(), Some(0.5));
    assert_eq!(metadata.boolean("flag").unwrap(), Some(true));
    assert_eq!(metadata.strings("strings").unwrap().unwrap(), ["a", ""]);
    assert_eq!(metadata.floats("floats").unwrap().unwrap(), [1.0, -2.0]);
    assert_eq!(metadata.integers("integers").unwrap().unwrap(), [3, -4]);
    assert_eq!(metadata.string("absent").unwrap(), None);
}

#[test]
fn reads_integers_of_every_width() {
    use kind::*;
    for (id, width) in [(U8, 1), (I8, 1), (U16, 2), (I16, 2), (U32, 4), (I32, 4), (U64, 8), (I64, 8)] {
        let gguf = open_bytes(&with_raw_value(id, &[1; 8][..width])).unwrap();
        assert_eq!(gguf.metadata.integer("k").unwrap(), Some(0x0101_0101_0101_0101 >> (64 - 8 * width)));
    }
}

#[test]
fn a_value_of_the_wrong_type_names_the_key_and_the_file() {
    let mut writer = sample();
    writer.values.insert("negative".into(), Value::Integer(-1));
    let metadata = writer.open().metadata;
    let message = metadata.integer("name").unwrap_err().to_string();
    assert!(message.contains("model.gguf") && message.contains("\"name\"") && message.contains("a string"));
    assert!(metadata.integer("negative").unwrap_err().to_string().contains("-1"));
}

#[test]
fn finds_tensors_at_any_alignment() {
    for alignment in [1, 32, 256] {
        let gguf = sample().integer("general.alignment", alignment).open();
        let tensor = &gguf.tensors["second"];
        assert_eq!((&tensor.shape[..], &tensor.format), (&[2, 32][..], &Ok(Format::Q4_0)));
        assert_eq!(tensor.file.read(tensor.offset..tensor.file.len()).unwrap(), [2; 36]);
    }
    assert!(refusal(&sample().integer("general.alignment", 24).to_bytes()).contains("power of two"));
}

#[test]
fn the_magic_marks_powerinfer_files() {
    assert!(!sample().open().powerinfer);
    assert!(Writer { powerinfer: true, ..sample() }.open().powerinfer);
}

#[test]
fn an_unsupported_tensor_type_is_listed_by_name() {
    let mut writer = sample();
    writer.tensors.get_mut("second").unwrap().type_id = 34;
    assert_eq!(writer.open().tensors["second"].format, Err("TQ1_0".into()));
}

#[test]
fn every_truncation_is_reported() {
    let bytes = sample().to_bytes();
    for length in 1..bytes.len() {
        assert!(refusal(&bytes[..length]).contains("truncated"), "cut at {length}");
    }
}

#[test]
fn says_what_a_file_is_when_it_is_not_gguf() {
    for (bytes, expected) in [
        (&b""[..], "empty"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\xEF\xBB\xBF<html lang=en>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"tjgg\x03\0\0\0", "old GGML"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"plain text", "not a GGUF file"),
    ] {
        assert!(refusal(bytes).contains(expected), "{expected}");
    }
}

#[test]
fn absurd_sizes_are_refused() {
    let huge = u64::MAX.to_le_bytes();
    assert!(refusal(&with_raw_value(kind::STRING, &huge)).contains("truncated"));
    assert!(refusal(&with_raw_value(kind::ARRAY, &[&[0; 4], &huge[..]].concat())).contains("truncated"));
    let nested = [&kind::ARRAY.to_le_bytes()[..], &1u64.to_le_bytes()].concat().repeat(100_000);
    assert!(refusal(&with_raw_value(kind::ARRAY, &nested)).contains("too deeply"));
    let overflowing = sample().tensor("t", &[usize::MAX / 2 + 1, 32], Format::Q8_0, vec![]);
    assert!(refusal(&overflowing.to_bytes()).contains("\"t\" ends at"));
    assert!(refusal(&sample().tensor("t", &[2, 48], Format::Q8_0, vec![0; 102]).to_bytes()).contains("whole Q8_0"));
}

#[test]
fn a_count_that_fits_a_large_file_but_not_memory_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let count = 3_000_000u64.to_le_bytes();
    for (header, expected) in [
        (with_raw_value(kind::ARRAY, &[&kind::STRING.to_le_bytes()[..], &count].concat()), "a length of 3000000"),
        ([&b"GGUF\x03\0\0\0"[..], &count].concat(), "a length of 3000000"),
        ([&b"GGUF\x03\0\0\0"[..], &[0; 8], &1u64.to_le_bytes(), &count].concat(), "a name of 3000000 bytes"),
    ] {
        std::fs::write(&path, header).unwrap();
        std::fs::File::options().write(true).open(&path).unwrap().set_len(100 << 20).unwrap();
        assert!(Gguf::open(&path).unwrap_err().to_string().contains(expected), "{expected}");
    }
}

#[test]
fn tensors_that_overlap_are_refused() {
    let message = refusal(&sample().tensor("first", &[17], Format::F16, vec![1; 32]).to_bytes());
    assert!(message.contains("\"first\" runs into tensor \"second\""), "{message}");
}

#[test]
fn q2_0_with_groups_of_128_is_named() {
    let message = refusal(&sample().tensor("first", &[4096], Format::Q2_0, vec![1; 4096 / 128 * 34]).to_bytes());
    assert!(message.contains("groups of 128"), "{message}");
}
