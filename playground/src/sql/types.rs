//! Column types, with their character sets and collations.

use datafusion::sql::sqlparser::ast::{self, EnumMember};
use tideline_codec::collation::Collation;
use tideline_codec::schema::{FieldType, TypeCode};
use tideline_query::Error;

use super::unsupported;
use crate::Result;

pub const MICROS_DIGITS: i64 = 6;
/// The collation that each character set has in TiDB unless another is named.
const DEFAULT_COLLATIONS: [&str; 6] =
    ["utf8mb4_bin", "utf8_bin", "latin1_bin", "ascii_bin", "gbk_chinese_ci", "binary"];

/// Reads a type from its printed form, such as `DECIMAL(15,2)` or `INT(10) UNSIGNED`.
pub fn field_type(sql: &ast::DataType) -> Result<FieldType> {
    use TypeCode as T;
    match sql {
        ast::DataType::Set(names) => return with_elements(T::SET, names.iter()),
        ast::DataType::Enum(members, _) => {
            let names = members.iter().map(|(EnumMember::Name(name) | EnumMember::NamedValue(name, _))| name);
            return with_elements(T::ENUM, names);
        }
        _ => {}
    }
    let text = sql.to_string().to_uppercase();
    let (numbers, mut words): (Vec<_>, Vec<_>) = text
        .split([' ', '(', ')', ','])
        .filter(|part| !part.is_empty())
        .partition(|part| part.parse::<i64>().is_ok());
    let numbers: Vec<i64> = numbers.iter().flat_map(|number| number.parse()).collect();
    let unsigned = words.pop_if(|word| *word == "UNSIGNED").is_some();
    let (plain, sized) = (FieldType::new, |code, length, scale| FieldType::new(code).sized(length, scale));
    let first_or = |default: i64| *numbers.first().unwrap_or(&default);
    let field = match (words.join(" ").as_str(), &numbers[..]) {
        ("TINYINT" | "BOOL" | "BOOLEAN", _) => plain(T::TINYINT),
        ("SMALLINT", _) => plain(T::SMALLINT),
        ("MEDIUMINT", _) => plain(T::MEDIUMINT),
        ("INT" | "INTEGER", _) => plain(T::INT),
        ("BIGINT", _) => plain(T::BIGINT),
        ("FLOAT", []) => sized(T::FLOAT, -1, -1),
        ("DOUBLE" | "DOUBLE PRECISION" | "REAL", []) => sized(T::DOUBLE, -1, -1),
        ("DECIMAL" | "NUMERIC" | "DEC", [] | [1..=65]) => sized(T::DECIMAL, first_or(10), 0),
        ("DECIMAL" | "NUMERIC" | "DEC", &[precision @ 1..=65, scale @ 0..=30]) if scale <= precision => {
            sized(T::DECIMAL, precision, scale)
        }
        ("DATE", []) => plain(T::DATE),
        ("DATETIME", [] | [0..=MICROS_DIGITS]) => sized(T::DATETIME, -1, first_or(0)),
        ("TIMESTAMP", [] | [0..=MICROS_DIGITS]) => sized(T::TIMESTAMP, -1, first_or(0)),
        ("TIME", [] | [0..=MICROS_DIGITS]) => sized(T::TIME, -1, first_or(0)),
        ("YEAR", [] | [4]) => sized(T::YEAR, 4, 0).with(FieldType::UNSIGNED),
        ("BIT", [] | [1..=64]) => sized(T::BIT, first_or(1), 0).with(FieldType::UNSIGNED),
        ("JSON", []) => plain(T::JSON),
        ("VECTOR", [] | [0..=16_383]) => sized(T::VECTOR, first_or(-1), 0),
        ("CHAR" | "BINARY", [] | [0..=255]) => sized(T::CHAR, first_or(1), 0),
        ("VARCHAR", &[length @ 0..=16_383]) | ("VARBINARY", &[length @ 0..=65_535]) => {
            sized(T::VARCHAR, length, 0)
        }
        ("TINYTEXT" | "TINYBLOB", []) => sized(T::TINYTEXT, (1 << 8) - 1, 0),
        ("TEXT" | "BLOB", []) => sized(T::TEXT, (1 << 16) - 1, 0),
        ("MEDIUMTEXT" | "MEDIUMBLOB", []) => sized(T::MEDIUMTEXT, (1 << 24) - 1, 0),
        ("LONGTEXT" | "LONGBLOB", []) => sized(T::LONGTEXT, (1 << 32) - 1, 0),
        _ => return Err(unsupported(format!("the type {sql}"))),
    };
    match unsigned {
        true if field.is_integer() => Ok(field.with(FieldType::UNSIGNED)),
        true => Err(unsupported(format!("the type {sql}"))),
        false if text.contains("BINARY") || text.contains("BLOB") => Ok(field.binary()),
        false => Ok(field),
    }
}

fn with_elements<'a>(code: TypeCode, names: impl Iterator<Item = &'a String>) -> Result<FieldType> {
    let elements: Vec<String> = names.map(|name| name.trim_end_matches(' ').into()).collect();
    let distinct = std::collections::HashSet::<_>::from_iter(&elements).len();
    let is_bad_set =
        code == TypeCode::SET && (distinct > 64 || elements.iter().any(|name| name.contains(',')));
    if distinct < elements.len() || distinct > u16::MAX.into() || is_bad_set {
        return Err(Error::invalid(format!(
            "the {code} repeats an element, has too many, or has one with a comma"
        )));
    }
    Ok(FieldType { elements, ..FieldType::new(code) })
}

/// The character set and the collation that `options` name, as in `CHARSET = gbk`, or else those of `inherited`.
///
/// Refuses any other option, but for `ENGINE = InnoDB`.
pub fn charset(options: &str, inherited: &str) -> Result<(String, String)> {
    let options = options.to_lowercase().replace("utf8mb3", "utf8").replace("character set", "charset");
    let mut words =
        options.split([' ', '=', ',', '\'', '"', '`']).filter(|word| !["", "default"].contains(word));
    let (mut charset, mut collation) = (None, None);
    while let Some(option) = words.next() {
        match (option, words.next()) {
            ("engine", Some("innodb")) => {}
            ("charset", name @ Some(_)) => charset = name,
            ("collate", name @ Some(_)) => collation = name,
            (_, value) => return Err(unsupported(format!("{option} {}", value.unwrap_or_default()))),
        }
    }
    let charset_of = |collation: &str| collation.split('_').next().unwrap_or_default().to_owned();
    let collation = match (charset, collation) {
        (Some(charset), Some(collation)) if charset != charset_of(collation) => {
            return Err(Error::invalid(format!("{collation} is not a collation of {charset}")));
        }
        (_, Some(collation)) => collation,
        (Some(charset), None) => {
            let default = DEFAULT_COLLATIONS.into_iter().find(|collation| charset_of(collation) == charset);
            default.ok_or_else(|| unsupported(format!("the character set {charset}")))?
        }
        (None, None) => inherited,
    };
    Collation::named(collation).ok_or_else(|| unsupported(format!("the collation {collation}")))?;
    Ok((charset_of(collation), collation.into()))
}
