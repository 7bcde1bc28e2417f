//! The sort key of each character, from the tables that `weights.sh` writes.
//!
//! These collations are frozen at Unicode 4.0 and 9.0, and leave out contractions and normalisation. A Unicode
//! library follows a later version, and so orders differently.

use std::sync::LazyLock;

use super::Collation;

pub(super) struct Weights {
    /// Where the key of each code point starts in `keys`, and then where the last ends.
    starts: Vec<u32>,
    keys: Vec<u8>,
    /// The key of every character past the table. Without one, it is made from the code point.
    beyond: Option<&'static [u8]>,
}

impl Weights {
    /// `None` for a collation that compares bytes.
    pub(super) fn of(collation: Collation) -> Option<&'static Self> {
        macro_rules! table {
            ($file:literal, $beyond:expr) => {{
                static TABLE: LazyLock<Weights> =
                    LazyLock::new(|| Weights::unpack(include_bytes!($file), $beyond));
                Some(&*TABLE)
            }};
        }
        match collation {
            Collation::Binary | Collation::Bin | Collation::Bin0900 => None,
            Collation::GeneralCi => table!("utf8mb4_general_ci.zst", Some(b"\xff\xfd")),
            Collation::UnicodeCi => table!("utf8mb4_unicode_ci.zst", Some(b"\xff\xfd")),
            Collation::AiCi0900 => table!("utf8mb4_0900_ai_ci.zst", None),
            Collation::GbkBin => table!("gbk_bin.zst", Some(b"?")),
            Collation::GbkChineseCi => table!("gbk_chinese_ci.zst", Some(b"?")),
        }
    }

    fn unpack(packed: &[u8], beyond: Option<&'static [u8]>) -> Self {
        let lines = zstd::decode_all(packed).expect("a built-in table is zstd");
        let (mut starts, mut keys, mut key) = (vec![0], Vec::new(), Vec::<u8>::new());
        for line in lines.trim_ascii_end().split(|byte| *byte == b'\n') {
            match (line, key.last_mut()) {
                (b"+", Some(last)) => *last += 1,
                _ => key = hex::decode(line).expect("a built-in table is hex"),
            }
            keys.extend_from_slice(&key);
            starts.push(keys.len() as u32);
        }
        Self { starts, keys, beyond }
    }

    /// The key of a character that the table has.
    pub(super) fn listed(&self, point: u32) -> Option<&[u8]> {
        let ends = self.starts.get(point as usize..point as usize + 2)?;
        Some(&self.keys[ends[0] as usize..ends[1] as usize])
    }

    pub(super) fn append(&self, letter: char, key: &mut Vec<u8>) {
        let point = u32::from(letter);
        match self.listed(point).or(self.beyond) {
            Some(weights) => key.extend_from_slice(weights),
            // Unicode's implicit weights for an unassigned code point.
            None => key.extend(((0xfbc0 + (point >> 15)) << 16 | 0x8000 | point & 0x7fff).to_be_bytes()),
        }
    }
}
