//! Writes GGUF files for tests.

use std::collections::BTreeMap;
use std::path::Path;

pub(crate) use super::metadata::Value;
use super::metadata::kind;
use super::{DEFAULT_ALIGNMENT, Gguf, MAGIC, POWERINFER_MAGIC};
use crate::Result;
use crate::format::block::Format;

#[derive(Clone)]
pub(crate) struct RawTensor {
    /// Outermost first.
    pub shape: Vec<usize>,
    pub type_id: u32,
    pub bytes: Vec<u8>,
}

/// A file in the making. Setting a key or a tensor again replaces it.
#[derive(Clone, Default)]
pub(crate) struct Writer {
    pub powerinfer: bool,
    pub values: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, RawTensor>,
}

impl Writer {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    pub(crate) fn value(mut self, key: &str, value: Value) -> Self {
        self.values.insert(key.into(), value);
        self
    }

    pub(crate) fn string(self, key: &str, value: &str) -> Self {
        self.value(key, Value::String(value.into()))
    }

    pub(crate) fn integer(self, key: &str, value: u64) -> Self {
        self.value(key, Value::Integer(value.into()))
    }

    pub(crate) fn float(self, key: &str, value: f32) -> Self {
        self.value(key, Value::Float(value))
    }

    pub(crate) fn boolean(self, key: &str, value: bool) -> Self {
        self.value(key, Value::Boolean(value))
    }

    pub(crate) fn strings(self, key: &str, values: &[impl AsRef<str>]) -> Self {
        self.value(key, Value::Strings(values.iter().map(|value| value.as_ref().into()).collect()))
    }

    pub(crate) fn floats(self, key: &str, values: &[f32]) -> Self {
        self.value(key, Value::Floats(values.into()))
    }

    pub(crate) fn integers(self, key: &str, values: &[i64]) -> Self {
        self.value(key, Value::Integers(values.into()))
    }

    /// `shape` is `[rows, columns]` or `[columns]`; `bytes` are in the file's layout.
    pub(crate) fn tensor(mut self, name: &str, shape: &[usize], format: Format, bytes: Vec<u8>) -> Self {
        self.tensors.insert(name.into(), RawTensor { shape: shape.into(), type_id: format.gguf_id(), bytes });
        self
    }

    /// Removes a key or a tensor.
    pub(crate) fn without(mut self, name: &str) -> Self {
        assert!(self.values.remove(name).is_some() || self.tensors.remove(name).is_some(), "no {name} to remove");
        self
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let alignment = match self.values.get("general.alignment") {
            Some(Value::Integer(alignment)) => *alignment as usize,
            _ => DEFAULT_ALIGNMENT as usize,
        };
        let mut out = Vec::from(if self.powerinfer { POWERINFER_MAGIC } else { MAGIC });
        out.extend(3u32.to_le_bytes());
        put_length(&mut out, self.tensors.len());
        put_length(&mut out, self.values.len());
        for (key, value) in &self.values {
            put_string(&mut out, key);
            put_value(&mut out, value);
        }
        let mut offset = 0;
        for (name, tensor) in &self.tensors {
            put_string(&mut out, name);
            out.extend((tensor.shape.len() as u32).to_le_bytes());
            tensor.shape.iter().rev().for_each(|size| put_length(&mut out, *size));
            out.extend(tensor.type_id.to_le_bytes());
            put_length(&mut out, offset);
            offset += tensor.bytes.len().next_multiple_of(alignment);
        }
        for tensor in self.tensors.values() {
            out.resize(out.len().next_multiple_of(alignment), 0);
            out.extend(&tensor.bytes);
        }
        out
    }

    pub(crate) fn write(&self, path: &Path) {
        std::fs::write(path, self.to_bytes()).unwrap();
    }

    /// Writes a temporary file and opens it.
    pub(crate) fn open(&self) -> Gguf {
        open_bytes(&self.to_bytes()).unwrap()
    }
}

pub(crate) fn open_bytes(bytes: &[u8]) -> Result<Gguf> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    std::fs::write(&path, bytes).unwrap();
    Gguf::open(&path)
}

fn put_length(out: &mut Vec<u8>, length: usize) {
    out.extend((length as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, string: &str) {
    put_length(out, string.len());
    out.extend(string.as_bytes());
}

/// Uses the widths that llama.cpp expects: u32 for an integer, i32 in an array.
fn put_value(out: &mut Vec<u8>, value: &Value) {
    let mut put = |id: u32, bytes: &[u8]| out.extend([&id.to_le_bytes(), bytes].concat());
    let array = |id: u32, length: usize| [&id.to_le_bytes()[..], &(length as u64).to_le_bytes()].concat();
    match value {
        Value::Integer(integer) => match u32::try_from(*integer) {
            Ok(small) => put(kind::U32, &small.to_le_bytes()),
            Err(_) if *integer < 0 => put(kind::I64, &(*integer as i64).to_le_bytes()),
            Err(_) => put(kind::U64, &(*integer as u64).to_le_bytes()),
        },
        Value::Float(float) => put(kind::F32, &float.to_le_bytes()),
        Value::Boolean(boolean) => put(kind::BOOLEAN, &[u8::from(*boolean)]),
        Value::String(string) => {
            put(kind::STRING, &[]);
            put_string(out, string);
        }
        Value::Integers(items) if items.iter().any(|&item| i32::try_from(item).is_err()) => {
            put(kind::ARRAY, &array(kind::I64, items.len()));
            out.extend(items.iter().flat_map(|item| item.to_le_bytes()));
        }
        Value::Integers(items) => {
            put(kind::ARRAY, &array(kind::I32, items.len()));
            out.extend(items.iter().flat_map(|item| i32::try_from(*item).unwrap().to_le_bytes()));
        }
        Value::Floats(items) => {
            put(kind::ARRAY, &array(kind::F32, items.len()));
            out.extend(items.iter().flat_map(|item| item.to_le_bytes()));
        }
        Value::Strings(items) => {
            put(kind::ARRAY, &array(kind::STRING, items.len()));
            items.iter().for_each(|item| put_string(out, item));
        }
        Value::Booleans(items) => {
            put(kind::ARRAY, &array(kind::BOOLEAN, items.len()));
            out.extend(items.iter().map(|&item| u8::from(item)));
        }
        Value::OtherArray => put(kind::ARRAY, &array(kind::ARRAY, 0)),
    }
}
