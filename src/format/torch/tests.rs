use super::testing::{archive, int32_file, pickle};
use super::*;
use crate::format::mutation::mutants;

fn file(pickle: &[u8], values: &[u8]) -> Vec<u8> {
    archive(&[("data.pkl", pickle), ("data/0", values)])
}

#[test]
fn reads_each_type_from_its_offset() {
    for (storage, values) in [
        ("IntStorage", [9, 2, 300].map(i32::to_le_bytes).concat()),
        ("LongStorage", [9, 2, 300].map(i64::to_le_bytes).concat()),
        ("FloatStorage", [9.0, 2.0, 300.0].map(f32::to_le_bytes).concat()),
        ("HalfStorage", [9.0, 2.0, 300.0].map(|value| f16::from_f32(value).to_le_bytes()).concat()),
    ] {
        assert_eq!(parse(&file(&pickle(storage, 1, 2, 1), &values), 2).unwrap(), [2.0, 300.0], "{storage}");
    }
}

#[test]
fn refuses_anything_but_the_expected_vector() {
    let sound = pickle("IntStorage", 0, 2, 1);
    let mut flipped = int32_file(&[0x5555_5555; 2]);
    let values = flipped.windows(8).position(|window| window == [0x55; 8]).unwrap();
    flipped[values] ^= 1;
    for (bytes, expected) in [
        (int32_file(&[1, 2, 3]), "3 values, where 2"),
        (file(&sound, &[0; 7]), "cut short"),
        (file(&sound, &vec![0; MAX_ENTRY_BYTES as usize]), "too large"),
        (flipped, "data/0 cannot be read"),
        (file(&pickle("IntStorage", 0, 2, 2), &[0; 16]), "contiguous"),
        (file(&pickle("BoolStorage", 0, 2, 1), &[0; 2]), "BoolStorage"),
        (file(b"\x80\x02cbuiltins\nprint\n)R.", &[0; 8]), "one contiguous 1-D tensor"),
        (archive(&[("data.pkl", &sound), ("data/0", &[0; 8]), ("byteorder", b"big")]), "little-endian"),
        (archive(&[("data/0", &[0; 8])]), "no data.pkl"),
        (sound.clone(), "not a zip"),
    ] {
        let message = parse(&bytes, 2).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_damaged_zip_gives_an_error_or_the_same_values() {
    let sound = int32_file(&[1, 2, 3]);
    let read: Vec<_> = mutants(&sound, sound.len(), 3000).filter_map(|bytes| parse(&bytes, 3).ok()).collect();
    assert!(!read.is_empty() && read.iter().all(|values| values == &[1.0, 2.0, 3.0]));
}

#[test]
fn a_damaged_pickle_gives_an_error_or_a_vector_of_the_right_length() {
    let sound = pickle("IntStorage", 0, 3, 1);
    let read: Vec<_> =
        mutants(&sound, sound.len(), 3000).filter_map(|bytes| parse(&file(&bytes, &[0; 64]), 3).ok()).collect();
    assert!(!read.is_empty() && read.iter().all(|values| values.len() == 3));
}
