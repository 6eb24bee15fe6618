//! Writes `.pt` files for tests.

use std::io::{Cursor, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

/// The pickle of `size` values at `offset` in a storage of the class `storage`.
pub(super) fn pickle(storage: &str, offset: u32, size: u32, stride: u32) -> Vec<u8> {
    let integer = |value: u32| [&b"J"[..], &value.to_le_bytes()].concat();
    [
        &b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n((X\x07\0\0\0storagectorch\n"[..],
        storage.as_bytes(),
        b"\nX\x01\0\0\x000X\x03\0\0\0cpu",
        &integer(offset + size * stride),
        b"tQ",
        &integer(offset),
        &integer(size),
        b"\x85",
        &integer(stride),
        b"\x85\x89ccollections\nOrderedDict\n)RtR.",
    ]
    .concat()
}

pub(super) fn archive(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for (name, content) in entries {
        writer.start_file(format!("archive/{name}"), options).unwrap();
        writer.write_all(content).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

pub(crate) fn int32_file(values: &[i32]) -> Vec<u8> {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    archive(&[("data.pkl", &pickle("IntStorage", 0, values.len() as u32, 1)), ("data/0", &bytes)])
}
