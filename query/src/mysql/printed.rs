//! Finds a part of a JSON value without parsing it.
//!
//! A value of type JSON is held as TiDB prints it: valid, each name once and quoted in one way, with `, ` and `: `
//! between the parts. So a part's text is a slice of the whole's.

pub(super) enum Step {
    /// Its name, quoted.
    Member(String),
    Element(usize),
}

pub(super) struct PrintedPath(pub(super) Vec<Step>);

impl PrintedPath {
    pub(super) fn find<'a>(&self, document: &'a str) -> Option<&'a str> {
        // What is left starts with the value that has been reached.
        let mut rest = document;
        for step in &self.0 {
            rest = match (step, rest.as_bytes()) {
                (Step::Member(name), [b'{', b'"', ..]) => {
                    let mut member = &rest[1..];
                    while !member.starts_with(name.as_str()) {
                        member = next(&member[length(member) + ": ".len()..])?;
                    }
                    &member[name.len() + ": ".len()..]
                }
                (Step::Element(_), [b'[', b']', ..]) => return None,
                (Step::Element(at), [b'[', ..]) => {
                    (0..*at).try_fold(&rest[1..], |element, _| next(element))?
                }
                (Step::Element(0), _) => rest,
                _ => return None,
            };
        }
        Some(&rest[..length(rest)])
    }
}

/// What follows the first value and its comma, unless that is the last of its container.
fn next(text: &str) -> Option<&str> {
    text[length(text)..].strip_prefix(", ")
}

/// That of the value that `text` starts with.
fn length(text: &str) -> usize {
    let (bytes, mut at, mut depth) = (text.as_bytes(), 0, 0);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => {
                at += 1;
                while bytes.get(at).is_some_and(|byte| *byte != b'"') {
                    at += if bytes[at] == b'\\' { 2 } else { 1 };
                }
            }
            b'[' | b'{' => depth += 1,
            b',' | b':' | b']' | b'}' if depth == 0 => break,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use tideline_codec::json::Json;

    use super::super::json::Path;

    const NAMES: [&str; 7] = ["a", "ab", "", "a\"", "\\", "é, ]}: \u{2028}", "{["];

    fn value(rng: &mut StdRng, depth: u32) -> Json {
        let (name, count) =
            (|rng: &mut StdRng| NAMES.choose(rng).unwrap().to_string(), rng.random_range(0..6));
        match rng.random_range(0..if depth == 0 { 4 } else { 12 }) {
            0 => Json::Null,
            1 => Json::Integer(-count),
            2 => Json::Float(1.5e300),
            3 => Json::String(name(rng)),
            4..8 => Json::Array((0..count).map(|_| value(rng, depth - 1)).collect()),
            _ => Json::Object((0..count).map(|_| (name(rng), value(rng, depth - 1))).collect()),
        }
    }

    #[test]
    fn a_path_finds_in_the_text_what_it_does_in_the_value() {
        let (mut rng, mut found) = (StdRng::seed_from_u64(1), 0);
        for _ in 0..10_000 {
            let (document, mut text) = (value(&mut rng, 3), "$".to_owned());
            for _ in 0..rng.random_range(0..4) {
                text += &match rng.random() {
                    true => format!("[{}]", rng.random_range(0..3)),
                    false => format!(".{}", serde_json::to_string(NAMES.choose(&mut rng).unwrap()).unwrap()),
                };
            }
            let (path, printed) = (Path::parse(&text).unwrap(), document.to_string());
            let expected = path.find(&document).unwrap().first().map(ToString::to_string);
            assert_eq!(path.printed().unwrap().find(&printed), expected.as_deref(), "{text} in {printed}");
            found += usize::from(expected.is_some() && text != "$");
        }
        assert!(found > 500, "only {found} paths led anywhere");
    }
}
