//! TiDB's collations: which strings are equal, how they sort, and what `LIKE` matches.
//!
//! Strings compare as the bytes of their *sort keys* do. Under `utf8mb4_general_ci`, `'a'` and `'À '` both have
//! the key `00 41`. Most collations drop trailing spaces first, the default among them, so `'a' < 'a\t'`, which
//! is not so in MySQL. This is TiDB's "new collation framework".

mod like;
mod weights;

use std::borrow::Cow;
use std::fmt;

pub use self::like::Like;
use self::weights::Weights;

/// A way to compare strings. Collations that differ only in their character set are one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collation {
    /// `binary`: bytes, with no characters.
    Binary,
    /// `utf8mb4_bin`, and that of `utf8`, `ascii` and `latin1`: bytes without trailing spaces.
    Bin,
    /// `utf8mb4_0900_bin`: bytes.
    Bin0900,
    /// `utf8mb4_general_ci`: one weight for each character, without case or accents.
    GeneralCi,
    /// `utf8mb4_unicode_ci`: the primary weights of Unicode 4.0.
    UnicodeCi,
    /// `utf8mb4_0900_ai_ci`: the primary weights of Unicode 9.0. Trailing spaces count.
    AiCi0900,
    /// `gbk_bin`: the bytes in GBK.
    GbkBin,
    /// `gbk_chinese_ci`: by pinyin, without case.
    GbkChineseCi,
}

const NAMES: [(&str, Collation); 16] = [
    ("binary", Collation::Binary),
    ("utf8mb4_bin", Collation::Bin),
    ("utf8mb4_0900_bin", Collation::Bin0900),
    ("utf8mb4_general_ci", Collation::GeneralCi),
    ("utf8mb4_unicode_ci", Collation::UnicodeCi),
    ("utf8mb4_0900_ai_ci", Collation::AiCi0900),
    ("gbk_bin", Collation::GbkBin),
    ("gbk_chinese_ci", Collation::GbkChineseCi),
    ("utf8_bin", Collation::Bin),
    ("utf8_general_ci", Collation::GeneralCi),
    ("utf8_unicode_ci", Collation::UnicodeCi),
    ("utf8mb3_bin", Collation::Bin),
    ("utf8mb3_general_ci", Collation::GeneralCi),
    ("utf8mb3_unicode_ci", Collation::UnicodeCi),
    ("ascii_bin", Collation::Bin),
    ("latin1_bin", Collation::Bin),
];

impl Collation {
    /// The collation of this name, in any case. `None` if it is not one that we can compare by.
    pub fn named(name: &str) -> Option<Self> {
        NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, collation)| *collation)
    }

    /// Whether trailing spaces are ignored.
    pub fn pads(self) -> bool {
        !matches!(self, Self::Binary | Self::Bin0900 | Self::AiCi0900)
    }

    /// Whether the sort key of a string with no trailing space is the string itself.
    pub fn is_bytewise(self) -> bool {
        matches!(self, Self::Binary | Self::Bin | Self::Bin0900)
    }

    /// The bytes by which `text` sorts, and which stand for it in a key. Where characters have weights, the key
    /// ends at the first byte that is not UTF-8.
    pub fn sort_key(self, text: &[u8]) -> Cow<'_, [u8]> {
        let spaces = text.iter().rev().take_while(|byte| self.pads() && **byte == b' ').count();
        let text = &text[..text.len() - spaces];
        let Some(weights) = Weights::of(self) else { return Cow::Borrowed(text) };
        let mut key = Vec::with_capacity(2 * text.len());
        let valid = text.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        valid.chars().for_each(|letter| weights.append(letter, &mut key));
        Cow::Owned(key)
    }
}

impl fmt::Display for Collation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES.iter().find(|(_, collation)| collation == self).ok_or(fmt::Error)?.0)
    }
}
