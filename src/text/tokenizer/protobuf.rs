//! As much of Protocol Buffers' wire format as a SentencePiece model needs.

pub(super) enum Field<'a> {
    Integer(u64),
    Float(f32),
    /// A string, or a message.
    Bytes(&'a [u8]),
}

/// A message's fields with their numbers, or `None` if it is malformed.
pub(super) fn fields(mut message: &[u8]) -> Option<Vec<(u64, Field<'_>)>> {
    let rest = &mut message;
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let tag = varint(rest)?;
        let field = match tag & 7 {
            0 => Field::Integer(varint(rest)?),
            1 => Field::Bytes(rest.split_off(..8)?),
            2 => {
                let length = usize::try_from(varint(rest)?).ok()?;
                Field::Bytes(rest.split_off(..length)?)
            }
            5 => Field::Float(f32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?)),
            _ => return None,
        };
        fields.push((Some(tag >> 3).filter(|&number| number > 0)?, field));
    }
    Some(fields)
}

/// Seven bits a byte, the lowest first; a set top bit means that more follow.
fn varint(rest: &mut &[u8]) -> Option<u64> {
    let last = rest.iter().take(10).position(|byte| byte >> 7 == 0)?;
    Some(rest.split_off(..=last)?.iter().rev().fold(0, |integer, byte| integer << 7 | u64::from(byte & 0x7F)))
}
