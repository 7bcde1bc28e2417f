//! `LIKE` under a collation. It compares one character with one, so `ß` never matches `ss`, and it never trims.

use super::Collation;
use super::weights::Weights;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Token {
    Literal(u32),
    One,
    Many,
}

/// A compiled pattern.
#[derive(Debug)]
pub struct Like {
    collation: Collation,
    tokens: Vec<Token>,
}

impl Like {
    /// `%` is any text and `_` one character, or one byte under `binary`. `escape` makes the next one literal.
    pub fn new(collation: Collation, pattern: &[u8], escape: Option<char>) -> Self {
        let mut units = units(collation, pattern).into_iter();
        let mut tokens = Vec::new();
        while let Some(unit) = units.next() {
            tokens.push(match char::from_u32(unit) {
                letter if letter == escape => Token::Literal(units.next().unwrap_or(unit)),
                Some('_') => Token::One,
                Some('%') => Token::Many,
                _ => Token::Literal(unit),
            });
        }
        Self { collation, tokens }
    }

    /// Whether it is a pattern of bytes, not of characters.
    pub fn is_binary(&self) -> bool {
        self.collation == Collation::Binary
    }

    /// On a mismatch only the last `%` needs to take more, so the time is at worst text × pattern.
    pub fn matches(&self, text: &[u8]) -> bool {
        let text = units(self.collation, text);
        let (mut token, mut at, mut retry) = (0, 0, None);
        while let Some(unit) = text.get(at) {
            (token, at) = match (self.tokens.get(token), &mut retry) {
                (Some(Token::Literal(wanted)), _) if self.alike(*wanted, *unit) => (token + 1, at + 1),
                (Some(Token::One), _) => (token + 1, at + 1),
                (Some(Token::Many), retry) => *retry.insert((token + 1, at)),
                (_, Some(retry)) => {
                    retry.1 += 1;
                    *retry
                }
                (_, None) => return false,
            };
        }
        self.tokens[token..].iter().all(|token| *token == Token::Many)
    }

    fn alike(&self, a: u32, b: u32) -> bool {
        let weights = Weights::of(self.collation).filter(|_| self.collation != Collation::GbkBin);
        a == b
            || weights.is_some_and(|weights| match (weights.listed(a), weights.listed(b)) {
                (Some(a), Some(b)) => a == b,
                (None, None) => matches!(self.collation, Collation::GeneralCi | Collation::GbkChineseCi),
                _ => false,
            })
    }
}

fn units(collation: Collation, text: &[u8]) -> Vec<u32> {
    match collation {
        Collation::Binary => text.iter().map(|byte| u32::from(*byte)).collect(),
        _ => String::from_utf8_lossy(text).chars().map(u32::from).collect(),
    }
}
