//! The keys and values at the head of a GGUF file.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::Keys;
use super::cursor::Cursor;
use crate::format::file::ModelFile;
use crate::{Error, Result};

/// A value, with the file's many widths of number folded into one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Integer(i128),
    Float(f32),
    Boolean(bool),
    String(String),
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<String>),
    Booleans(Vec<bool>),
    /// An array of arrays, which nothing reads.
    OtherArray,
}

/// The ids of the types of value.
pub(super) mod kind {
    pub(crate) const U8: u32 = 0;
    pub(crate) const I8: u32 = 1;
    pub(crate) const U16: u32 = 2;
    pub(crate) const I16: u32 = 3;
    pub(crate) const U32: u32 = 4;
    pub(crate) const I32: u32 = 5;
    pub(crate) const F32: u32 = 6;
    pub(crate) const BOOLEAN: u32 = 7;
    pub(crate) const STRING: u32 = 8;
    pub(crate) const ARRAY: u32 = 9;
    pub(crate) const U64: u32 = 10;
    pub(crate) const I64: u32 = 11;
    pub(crate) const F64: u32 = 12;
}

/// The bytes of memory that an item of an array takes, beside a string's own.
const STRING_COST: u64 = 48;
const NUMBER_COST: u64 = 16;

/// Bounds the recursion into arrays of arrays.
const MAX_NESTING: usize = 8;

impl Value {
    fn read(cursor: &mut Cursor, key: &str, id: u32, depth: usize) -> Result<Self> {
        Ok(match id {
            kind::U8 => Self::Integer(u8::from_le_bytes(cursor.bytes()?).into()),
            kind::I8 => Self::Integer(i8::from_le_bytes(cursor.bytes()?).into()),
            kind::U16 => Self::Integer(u16::from_le_bytes(cursor.bytes()?).into()),
            kind::I16 => Self::Integer(i16::from_le_bytes(cursor.bytes()?).into()),
            kind::U32 => Self::Integer(cursor.u32()?.into()),
            kind::I32 => Self::Integer(i32::from_le_bytes(cursor.bytes()?).into()),
            kind::U64 => Self::Integer(cursor.u64()?.into()),
            kind::I64 => Self::Integer(i64::from_le_bytes(cursor.bytes()?).into()),
            kind::F32 => Self::Float(f32::from_le_bytes(cursor.bytes()?)),
            kind::F64 => Self::Float(f64::from_le_bytes(cursor.bytes()?) as f32),
            kind::BOOLEAN => Self::Boolean(cursor.bytes()? != [0]),
            kind::STRING => Self::String(cursor.string()?),
            kind::ARRAY if depth < MAX_NESTING => Self::read_array(cursor, key, depth)?,
            kind::ARRAY => return Err(cursor.damaged(format_args!("key {key:?} nests its arrays too deeply"))),
            _ => return Err(cursor.damaged(format_args!("key {key:?} has the unknown type {id}"))),
        })
    }

    fn read_array(cursor: &mut Cursor, key: &str, depth: usize) -> Result<Self> {
        let id = cursor.u32()?;
        let mut array = match id {
            kind::U8..=kind::I32 | kind::U64 | kind::I64 => Self::Integers(Vec::new()),
            kind::F32 | kind::F64 => Self::Floats(Vec::new()),
            kind::STRING => Self::Strings(Vec::new()),
            kind::BOOLEAN => Self::Booleans(Vec::new()),
            _ => Self::OtherArray,
        };
        // The array grows only as its items are read, so a false count reserves nothing.
        for _ in 0..cursor.count(1, if id == kind::STRING { STRING_COST } else { NUMBER_COST })? {
            match (&mut array, Self::read(cursor, key, id, depth + 1)?) {
                (Self::Integers(items), Self::Integer(item)) => items.push(item.try_into().unwrap_or(i64::MAX)),
                (Self::Floats(items), Self::Float(item)) => items.push(item),
                (Self::Strings(items), Self::String(item)) => items.push(item),
                (Self::Booleans(items), Self::Boolean(item)) => items.push(item),
                _ => {}
            }
        }
        Ok(array)
    }

    fn describe(&self) -> String {
        match self {
            Self::Integer(value) => format!("the integer {value}"),
            Self::Float(value) => format!("the float {value}"),
            Self::Boolean(_) => "a boolean".into(),
            Self::String(_) => "a string".into(),
            Self::Integers(_) => "an array of integers".into(),
            Self::Floats(_) => "an array of floats".into(),
            Self::Strings(_) => "an array of strings".into(),
            Self::Booleans(_) => "an array of booleans".into(),
            Self::OtherArray => "an array of arrays".into(),
        }
    }

    /// The items of an array of single values.
    pub(crate) fn items(&self) -> Option<Vec<Self>> {
        match self {
            Self::Integers(items) => Some(items.iter().map(|&item| Self::Integer(item.into())).collect()),
            Self::Floats(items) => Some(items.iter().copied().map(Self::Float).collect()),
            Self::Strings(items) => Some(items.iter().cloned().map(Self::String).collect()),
            Self::Booleans(items) => Some(items.iter().copied().map(Self::Boolean).collect()),
            _ => None,
        }
    }
}

/// A single number or boolean is spelt out. Anything else may be very long, so only its kind is named.
impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(formatter),
            Self::Float(value) => value.fmt(formatter),
            Self::Boolean(value) => value.fmt(formatter),
            other => other.describe().fmt(formatter),
        }
    }
}

/// Each getter gives `None` for a key that is absent, and an error for one of another type.
#[derive(Clone, Debug)]
pub(crate) struct Metadata {
    path: PathBuf,
    values: HashMap<String, Value>,
    /// Where the file holds each key's type and value.
    spans: Vec<(String, Range<usize>)>,
}

impl Metadata {
    pub(super) fn read(path: &Path, cursor: &mut Cursor, count: usize) -> Result<Self> {
        let (mut values, mut spans) = (HashMap::new(), Vec::new());
        for _ in 0..count {
            let key = cursor.name()?;
            let start = cursor.position();
            let id = cursor.u32()?;
            let value = Value::read(cursor, &key, id, 0)?;
            if values.contains_key(&key) {
                return Err(cursor.damaged(format_args!("key {key:?} appears twice")));
            }
            spans.push((key.clone(), start..cursor.position()));
            values.insert(key, value);
        }
        Ok(Self { path: path.to_owned(), values, spans })
    }

    /// Keys that stand for what another kind of file, at `path`, holds.
    pub(crate) fn from_values(path: &Path, values: HashMap<String, Value>) -> Self {
        Self { path: path.to_owned(), values, spans: Vec::new() }
    }

    /// Every key exactly as the file holds it, to be written to another.
    pub(crate) fn to_keys(&self) -> Result<Keys> {
        let file = ModelFile::open(&self.path)?;
        let copy = |(key, span): &(String, Range<usize>)| Ok((key.clone(), file.read(span.clone())?));
        self.spans.iter().map(copy).collect::<Result<_>>().map(Keys)
    }

    /// Replaces the value of `to` with that of `from`, if there is one.
    pub(in crate::format) fn rename(&mut self, from: &str, to: &str) {
        if let Some(value) = self.values.remove(from) {
            self.values.insert(to.into(), value);
        }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// The file that the keys came from.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The value of a key, whatever its type.
    pub(crate) fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key)
    }

    pub(crate) fn string(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "a string", |value| match value {
            Value::String(string) => Some(string.as_str()),
            _ => None,
        })
    }

    /// Accepts any type of integer; a negative one is an error.
    pub(crate) fn integer(&self, key: &str) -> Result<Option<u64>> {
        self.get(key, "an integer that is not negative", |value| match value {
            Value::Integer(integer) => u64::try_from(*integer).ok(),
            _ => None,
        })
    }

    pub(crate) fn float(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a float", |value| match value {
            Value::Float(float) => Some(*float),
            _ => None,
        })
    }

    pub(crate) fn boolean(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "a boolean", |value| match value {
            Value::Boolean(boolean) => Some(*boolean),
            _ => None,
        })
    }

    pub(crate) fn strings(&self, key: &str) -> Result<Option<&[String]>> {
        self.get(key, "an array of strings", |value| match value {
            Value::Strings(strings) => Some(strings.as_slice()),
            _ => None,
        })
    }

    pub(crate) fn floats(&self, key: &str) -> Result<Option<&[f32]>> {
        self.get(key, "an array of floats", |value| match value {
            Value::Floats(floats) => Some(floats.as_slice()),
            _ => None,
        })
    }

    pub(crate) fn integers(&self, key: &str) -> Result<Option<&[i64]>> {
        self.get(key, "an array of integers", |value| match value {
            Value::Integers(integers) => Some(integers.as_slice()),
            _ => None,
        })
    }

    fn get<'a, T>(&'a self, key: &str, expected: &str, take: fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.values.get(key) else { return Ok(None) };
        take(value).map(Some).ok_or_else(|| self.mismatch(key, expected, value))
    }

    /// The error for a key whose value is not of the `expected` type.
    pub(crate) fn mismatch(&self, key: &str, expected: &str, found: &Value) -> Error {
        Error::invalid_model(&self.path, format!("key {key:?} should be {expected}, but is {}", found.describe()))
    }
}
