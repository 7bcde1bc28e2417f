//! Collations against the vectors of TiKV's and TiFlash's tests.

use serde_json::Value;
use tideline_codec::collation::{Collation, Like};

use crate::vectors::vectors;

/// Each expected value with its collation. Without the new framework, strings compare as `binary` does.
fn expected(case: &Value) -> impl Iterator<Item = (&str, Collation, &Value)> {
    let all = case["expect"].as_object().unwrap().iter();
    all.filter(|(name, _)| !name.starts_with("gb18030")).map(|(name, value)| {
        (
            name.as_str(),
            Collation::named(if name == "old_framework" { "binary" } else { name }).unwrap(),
            value,
        )
    })
}

#[test]
fn collations_agree_with_the_vectors() {
    let text = |value: &Value| value.as_str().unwrap().as_bytes().to_vec();
    for vector in vectors("collations") {
        if vector["op"] == "like" {
            let escape = vector["escape"].as_str().unwrap().chars().next();
            for case in vector["cases"].as_array().unwrap() {
                for (name, collation, matches) in expected(case) {
                    // TiFlash takes each byte for a character there. An `ascii` column holds no other kind.
                    let collation = if name == "ascii_bin" { Collation::Binary } else { collation };
                    let like = Like::new(collation, &text(&vector["pattern"]), escape);
                    assert_eq!(like.matches(&text(&case["text"])), *matches, "{name} in {vector}");
                }
            }
            continue;
        }
        for (name, collation, value) in expected(&vector) {
            let key = |side: &str| collation.sort_key(&text(&vector[side])).into_owned();
            match vector["op"].as_str().unwrap() {
                "compare" => assert_eq!(key("a").cmp(&key("b")) as i64, *value, "{name} in {vector}"),
                "sort_key" => assert_eq!(hex::encode(key("a")), *value, "{name} in {vector}"),
                other => panic!("unknown operation {other}"),
            }
        }
    }
}

#[test]
fn keys_past_the_tables_and_of_invalid_text() {
    let key = |collation: Collation, text: &[u8]| hex::encode(collation.sort_key(text));
    assert_eq!(key(Collation::AiCi0900, "\u{10ffff}".as_bytes()), "fbe1ffff");
    assert_eq!(key(Collation::GeneralCi, b"a\xffb"), "0041");
    assert_eq!(key(Collation::Bin, b"a\xff  "), "61ff");
}
