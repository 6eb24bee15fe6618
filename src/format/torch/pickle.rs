//! Lists the literals of a pickle. Nothing is built and nothing is called.

/// The strings and the integers, each in the order of the pickle.
#[derive(Default)]
pub(super) struct Literals<'a> {
    /// A class or a function counts as two: its module and its name.
    pub strings: Vec<&'a str>,
    pub integers: Vec<u64>,
}

/// Gives `None` at any opcode that the pickle of a lone tensor has no use for.
pub(super) fn literals(mut pickle: &[u8]) -> Option<Literals<'_>> {
    let rest = &mut pickle;
    let mut found = Literals::default();
    loop {
        match *rest.split_off_first()? {
            // STOP
            b'.' => return Some(found),
            // MARK, the tuples, the booleans, BINPERSID, REDUCE, STACK_GLOBAL and MEMOIZE
            b'(' | b')' | b't' | 0x85..=0x89 | b'Q' | b'R' | 0x93 | 0x94 => {}
            // PROTO and BINPUT
            0x80 | b'q' => _ = unsigned(rest, 1)?,
            // FRAME
            0x95 => _ = unsigned(rest, 8)?,
            // BININT1, BININT2, and BININT unless it is negative
            b'K' => found.integers.push(unsigned(rest, 1)?),
            b'M' => found.integers.push(unsigned(rest, 2)?),
            b'J' => found.integers.push(unsigned(rest, 4).filter(|integer| integer >> 31 == 0)?),
            // SHORT_BINUNICODE, BINUNICODE and GLOBAL
            0x8c => found.strings.push(counted_string(rest, 1)?),
            b'X' => found.strings.push(counted_string(rest, 4)?),
            b'c' => found.strings.extend([line(rest)?, line(rest)?]),
            _ => return None,
        }
    }
}

fn unsigned(rest: &mut &[u8], bytes: usize) -> Option<u64> {
    Some(rest.split_off(..bytes)?.iter().rev().fold(0, |integer, byte| integer << 8 | u64::from(*byte)))
}

fn counted_string<'a>(rest: &mut &'a [u8], count_bytes: usize) -> Option<&'a str> {
    let length = usize::try_from(unsigned(rest, count_bytes)?).ok()?;
    str::from_utf8(rest.split_off(..length)?).ok()
}

fn line<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
    let length = rest.iter().position(|byte| *byte == b'\n')?;
    str::from_utf8(&rest.split_off(..=length)?[..length]).ok()
}
