//! `LIKE` patterns.
//!
//! A pattern that starts with `%` is not tried on each string. Its longest literal is searched for
//! in the one buffer that holds all of a pack's strings, and only the rows hit are looked at.

use arrow::array::{Array, BinaryArray};
use memchr::memmem::Finder;

use super::mask::Mask;
use crate::search::gallop;

/// Searching the whole buffer pays if at least one row in this many is still selected.
const SEARCH_DENSITY: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Token {
    Byte(u8),
    /// `_`
    One,
    /// `%`
    Many,
}

/// A compiled, case-sensitive `LIKE` pattern.
#[derive(Debug)]
pub struct Pattern {
    tokens: Vec<Token>,
    /// What every match starts with.
    prefix: Vec<u8>,
    /// What every match contains, if there is no prefix to reject rows by.
    needle: Option<Finder<'static>>,
    /// Containing the needle is all that the pattern asks.
    needle_suffices: bool,
    /// If it has a `%` and no `_`: what lies between each two `%`, and what follows the last.
    pieces: Option<(Vec<Finder<'static>>, Vec<u8>)>,
}

impl Pattern {
    /// Compiles `pattern`: `%` is any text, `_` one character, and `\` makes the next one literal.
    pub fn new(pattern: &str) -> Pattern {
        let mut tokens = Vec::new();
        let mut bytes = pattern.bytes();
        while let Some(byte) = bytes.next() {
            match byte {
                b'%' if tokens.last() == Some(&Token::Many) => {}
                b'%' => tokens.push(Token::Many),
                b'_' => tokens.push(Token::One),
                b'\\' => tokens.push(Token::Byte(bytes.next().unwrap_or(b'\\'))),
                _ => tokens.push(Token::Byte(byte)),
            }
        }
        let mut literals = vec![Vec::new()];
        for token in &tokens {
            match (token, literals.last_mut()) {
                (Token::Byte(byte), Some(literal)) => literal.push(*byte),
                _ => literals.push(Vec::new()),
            }
        }
        let prefix = literals[0].clone();
        let longest = literals.iter().max_by_key(|literal| literal.len());
        let needle = longest.filter(|literal| prefix.is_empty() && !literal.is_empty());
        let pieces = match &literals[..] {
            [_, middle @ .., suffix] if !tokens.contains(&Token::One) => {
                Some((middle.iter().map(|piece| Finder::new(piece).into_owned()).collect(), suffix.clone()))
            }
            _ => None,
        };
        Pattern {
            pieces,
            needle: needle.map(|literal| Finder::new(literal).into_owned()),
            needle_suffices: literals.len() == 3 && matches!(tokens[..], [Token::Many, .., Token::Many]),
            prefix,
            tokens,
        }
    }

    /// Whether no string from `min` to `max` can match.
    pub(super) fn excludes(&self, min: &[u8], max: &[u8]) -> bool {
        max < &self.prefix[..] || (min > &self.prefix[..] && !min.starts_with(&self.prefix))
    }

    /// Deselects the strings that do not match.
    pub(super) fn retain(&self, strings: &BinaryArray, mask: &mut Mask) {
        match &self.needle {
            Some(needle) if mask.count() * SEARCH_DENSITY >= strings.len() => {
                mask.and(&self.search(needle, strings))
            }
            _ => mask.retain_rows(|row| self.matches(strings.value(row))),
        }
    }

    fn search(&self, needle: &Finder, strings: &BinaryArray) -> Mask {
        let (offsets, buffer) = (strings.value_offsets(), strings.value_data());
        let end = offsets[strings.len()] as usize;
        let mut matched = Mask::none(strings.len());
        let mut row = 0;
        while let Some(found) = needle.find(&buffer[offsets[row] as usize..end]) {
            let start = offsets[row] as usize + found;
            row = gallop(row..strings.len(), |row| offsets[row + 1] as usize <= start);
            // If the first hit in a row runs over into the next row, so would any later one.
            let inside = start + needle.needle().len() <= offsets[row + 1] as usize;
            if inside && (self.needle_suffices || self.matches(strings.value(row))) {
                matched.set(row);
            }
            row += 1;
        }
        matched
    }

    fn matches(&self, text: &[u8]) -> bool {
        let Some((middle, suffix)) = &self.pieces else { return self.matches_by_token(text) };
        let rest = text.strip_prefix(&self.prefix[..]).and_then(|rest| rest.strip_suffix(&suffix[..]));
        let after = |rest: &'_ [u8], piece: &Finder| Some(piece.find(rest)? + piece.needle().len());
        rest.is_some_and(|rest| {
            middle.iter().try_fold(0, |at, piece| Some(at + after(&rest[at..], piece)?)).is_some()
        })
    }

    /// On a mismatch only the last `%` needs to take more, so the time is at worst text × pattern.
    fn matches_by_token(&self, text: &[u8]) -> bool {
        let after_character =
            |at: usize| at + 1 + text[at + 1..].iter().take_while(|&&b| b & 0xc0 == 0x80).count();
        let (mut token, mut at) = (0, 0);
        let mut retry = None;
        while at < text.len() {
            (token, at) = match (self.tokens.get(token), &mut retry) {
                (Some(Token::Byte(byte)), _) if *byte == text[at] => (token + 1, at + 1),
                (Some(Token::One), _) => (token + 1, after_character(at)),
                (Some(Token::Many), _) if token + 1 == self.tokens.len() => return true,
                (Some(Token::Many), retry) => *retry.insert((token + 1, at)),
                (_, Some(retry)) => {
                    retry.1 = after_character(retry.1);
                    *retry
                }
                (_, None) => return false,
            };
        }
        matches!(self.tokens[token..], [] | [Token::Many])
    }
}
