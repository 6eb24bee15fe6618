//! Text files as editors and shells write them.

use crate::{Error, Result};

/// Decodes UTF-8, or UTF-16 that starts with a byte order mark. The mark is dropped; line ends stay as they are.
pub(crate) fn decode_text_file(bytes: &[u8]) -> Result<String> {
    let text = match bytes {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => return Err(undecodable("is UTF-32")),
        [0xFF, 0xFE, rest @ ..] => decode_utf16(rest, u16::from_le_bytes)?,
        [0xFE, 0xFF, rest @ ..] => decode_utf16(rest, u16::from_be_bytes)?,
        _ => {
            let text = str::from_utf8(bytes)
                .map_err(|error| undecodable(&format!("is not valid UTF-8 at byte {}", error.valid_up_to())))?;
            text.strip_prefix('\u{FEFF}').unwrap_or(text).to_owned()
        }
    };
    // Latin text in unmarked UTF-16 passes for UTF-8 with a NUL beside each letter.
    if text.contains('\0') {
        return Err(undecodable("holds NUL bytes, so it is binary data or UTF-16 with no byte order mark"));
    }
    Ok(text)
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, []) = bytes.as_chunks() else {
        return Err(undecodable("is UTF-16 that ends in the middle of a character"));
    };
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<Result<_, _>>()
        .map_err(|_| undecodable("is UTF-16 with an unpaired surrogate"))
}

fn undecodable(fault: &str) -> Error {
    Error::InvalidInput(format!("the text {fault}: save it as UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_accepted_encoding_gives_the_same_text() {
        let text = "né 🦀\r\nend\n";
        let marked = format!("\u{FEFF}{text}");
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!(decode_text_file(bytes).unwrap(), text);
        }
        assert_eq!(decode_text_file(b"").unwrap(), "");
    }

    #[test]
    fn other_encodings_are_refused_with_the_reason() {
        let cases: [(&[u8], &str); 5] = [
            (b"caf\xE9 noir", "at byte 3"),
            (b"h\0i\0", "no byte order mark"),
            (b"\xFF\xFEh\0i", "middle of a character"),
            (b"\xFF\xFE\x3E\xD8h\0", "surrogate"),
            (b"\xFF\xFE\0\0h\0\0\0", "UTF-32"),
        ];
        for (bytes, reason) in cases {
            let message = decode_text_file(bytes).unwrap_err().to_string();
            assert!(message.contains(reason), "{message}");
        }
    }
}
