//! Cuts text into statements at its semicolons, as the text arrives.
//!
//! The server does the parsing. This knows only where MySQL's strings, quoted names and comments begin and
//! end, so that `SELECT ';'; -- ;` is one statement.

/// What the next character is part of.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Within {
    #[default]
    Code,
    Quotes(char),
    LineComment,
    BlockComment,
}

/// The statement that has begun but not ended.
#[derive(Default)]
pub struct Script {
    text: String,
    within: Within,
    /// Whether `text` holds more than blanks and comments.
    has_code: bool,
}

impl Script {
    /// Takes whole lines, without the last one's ending, and returns the statements that they complete.
    pub fn push(&mut self, lines: &str) -> Vec<String> {
        let lines = format!("{lines}\n");
        let mut statements = Vec::new();
        let mut rest = lines.as_str();
        while let Some(first) = rest.chars().next() {
            if self.within == Within::Code && first == ';' {
                statements.extend(self.finish());
                rest = &rest[1..];
            } else {
                let chars = self.step(first, rest);
                let (taken, left) = rest.split_at(rest.chars().take(chars).map(char::len_utf8).sum());
                self.text.push_str(taken);
                rest = left;
            }
        }
        statements
    }

    /// Whether a statement or a comment is still open.
    pub fn is_open(&self) -> bool {
        self.has_code || self.within == Within::BlockComment
    }

    /// Ends the statement, and returns it unless it is empty. A comment left open is returned, for the server
    /// to refuse: it may have swallowed statements.
    pub fn finish(&mut self) -> Option<String> {
        let ended = std::mem::take(self);
        ended.is_open().then(|| ended.text.trim().to_owned())
    }

    /// Moves past the start of `rest`, and returns how many characters that took.
    fn step(&mut self, first: char, rest: &str) -> usize {
        let dashes = || rest.strip_prefix("--").is_some_and(|after| after.starts_with(char::is_whitespace));
        let (within, chars) = match (self.within, first) {
            (Within::Code, _) if first == '#' || dashes() => (Within::LineComment, 1),
            (Within::Code, _) if rest.starts_with("/*") => (Within::BlockComment, 2),
            (Within::Code, _) => {
                self.has_code |= !first.is_whitespace();
                (if matches!(first, '\'' | '"' | '`') { Within::Quotes(first) } else { Within::Code }, 1)
            }
            (Within::Quotes('\'' | '"'), '\\') => (self.within, 2),
            (Within::Quotes(quote), _) if first == quote => (Within::Code, 1),
            (Within::LineComment, '\n') => (Within::Code, 1),
            (Within::BlockComment, _) if rest.starts_with("*/") => (Within::Code, 2),
            (Within::Quotes(_) | Within::LineComment | Within::BlockComment, _) => (self.within, 1),
        };
        self.within = within;
        chars
    }
}
