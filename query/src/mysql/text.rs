//! Which collation an operation on strings uses, and the sort keys by which it then compares.
//!
//! The default collation ignores trailing spaces, so even it needs a key. But most columns have no such value,
//! and then the column is its own key. The binder [assumes](Assumption) so, and the planner checks that against
//! the statistics of the very views that the query reads.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::array::{AsArray, StringViewArray};
use arrow::datatypes::DataType;
use datafusion::logical_expr::{Expr, Like as LikeExpr};
use tideline_codec::collation::{Collation, Like};
use tideline_codec::schema::FieldType;

use super::kernel::{Kernel, Meaning, Out};
use super::{Result, Type, Typed, convert, refuse};
use crate::Error;

/// How firmly a string holds to its collation. Of two, the lesser wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Coercibility {
    Explicit,
    Column,
    Literal,
    Number,
}

/// That no value in a column ends in a space.
#[derive(Debug)]
pub(crate) struct Assumption {
    pub(super) table: String,
    pub(super) column: String,
    /// Whether the plan would be wrong without it.
    pub(crate) is_used: AtomicBool,
}

impl Assumption {
    pub(crate) fn names(&self) -> (String, String) {
        (self.table.clone(), self.column.clone())
    }
}

/// Every character set is held as UTF-8.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Charset {
    Utf8mb4,
    /// `utf8mb3`, `ascii` and `latin1`, which TiDB treats as parts of `utf8mb4`.
    Subset,
    Gbk,
}

#[derive(Clone, Debug)]
pub(super) struct Text {
    /// Or the name of one that we do not have.
    pub(super) collation: Result<Collation, Arc<str>>,
    pub(super) charset: Charset,
    pub(super) coercibility: Coercibility,
    pub(super) trimmed: Option<Arc<Assumption>>,
    /// It may be a literal such as `0x41`, which is 65 among numbers.
    pub(super) is_hex: bool,
}

impl Text {
    /// The connection's collation is TiDB's default.
    pub(super) const LITERAL: Self = Self {
        collation: Ok(Collation::Bin),
        charset: Charset::Utf8mb4,
        coercibility: Coercibility::Literal,
        trimmed: None,
        is_hex: false,
    };

    pub(super) fn named(name: &str, coercibility: Coercibility) -> Self {
        let charset = match name.to_lowercase().split('_').next() {
            Some("utf8mb4" | "binary") => Charset::Utf8mb4,
            Some("gbk" | "gb18030") => Charset::Gbk,
            _ => Charset::Subset,
        };
        Self {
            collation: Collation::named(name).ok_or_else(|| name.into()),
            charset,
            coercibility,
            ..Self::LITERAL
        }
    }

    pub(super) fn of_column(declared: Option<&FieldType>, data_type: &DataType) -> Self {
        let name = match declared {
            _ if data_type.is_binary() => "binary",
            Some(it) if it.collation.is_empty() && it.charset == "gbk" => "gbk_chinese_ci",
            Some(it) if !it.collation.is_empty() && it.collation != "binary" => &it.collation,
            Some(it) if it.collation == "binary" => "utf8mb4_0900_bin",
            _ => "utf8mb4_bin",
        };
        Self::named(name, Coercibility::Column)
    }

    pub(super) fn with(self, coercibility: Coercibility) -> Self {
        Self { coercibility, ..self }
    }

    pub(super) fn binary(&self) -> Self {
        Self::named("binary", self.coercibility)
    }

    pub(super) fn is_binary(&self) -> bool {
        self.collation == Ok(Collation::Binary)
    }

    pub(super) fn collation(&self) -> Result<Collation> {
        self.collation.clone().or_else(|name| refuse(format!("collation {name}")))
    }

    pub(super) fn ignores_case(&self) -> Result<bool> {
        self.collation().map(|collation| !collation.is_bytewise() && collation != Collation::GbkBin)
    }

    /// That of an operation on all of `values`.
    pub(super) fn common<'a>(values: impl IntoIterator<Item = &'a Typed>) -> Result<Self> {
        let of = |value: &Typed| match &value.ty {
            Type::Json => Self::LITERAL.with(Coercibility::Column),
            ty => ty.text().cloned().unwrap_or(Self::LITERAL.with(Coercibility::Number)),
        };
        let mut all: Vec<_> = values.into_iter().map(of).collect();
        all.sort_by_key(|text| text.coercibility);
        let first = all.first().cloned().unwrap_or(Self::LITERAL);
        let is_hex = all.iter().any(|text| text.is_hex);
        Ok(Self { trimmed: None, is_hex, ..all.into_iter().try_fold(first, Self::meet)? })
    }

    fn meet(self, other: Self) -> Result<Self> {
        let rank = |text: &Self| {
            let is_bin = matches!(text.collation, Ok(Collation::Bin | Collation::GbkBin));
            let gives_way = text.coercibility != Coercibility::Explicit;
            (text.is_binary(), text.charset == Charset::Utf8mb4, is_bin && gives_way)
        };
        let has_rival_bin = [&self, &other].iter().any(|text| text.collation == Ok(Collation::Bin0900));
        match rank(&self).cmp(&rank(&other)) {
            _ if self.coercibility < other.coercibility => Ok(self),
            order if self.collation == other.collation => Ok(if order.is_ge() { self } else { other }),
            order if order.is_ne() && (!has_rival_bin || self.is_binary() || other.is_binary()) => {
                Ok(if order.is_gt() { self } else { other })
            }
            _ => Err(Error::unsupported(format!("a mix of collations {self} and {other} needs a COLLATE"))),
        }
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.collation {
            Ok(collation) => collation.fmt(f),
            Err(name) => name.fmt(f),
        }
    }
}

/// A value whose bytes compare as `value` does under the collation of `text`.
pub(super) fn sort_key(value: Typed, text: &Text) -> Result<Typed> {
    let (collation, trimmed) = (text.collation()?, value.ty.text().and_then(|own| own.trimmed.clone()));
    let value = convert::to_text_as(value, text)?;
    if collation.is_bytewise() && !collation.pads() {
        return Ok(value);
    }
    if let Some(assumption) = trimmed.filter(|_| collation.is_bytewise()) {
        assumption.is_used.store(true, Relaxed);
        return Ok(value);
    }
    let key = Type::Text(if collation.is_bytewise() { text.clone() } else { text.binary() });
    let kernel = Kernel::new(format!("{collation}_key"), [value], key).meaning(Meaning::SortKey(collation));
    if !collation.is_bytewise() {
        return Ok(kernel.strict(move |row| Ok(Out::Bytes(collation.sort_key(row.bytes(0))))));
    }
    Ok(kernel.batch(|arrays, _| {
        let texts = arrays[0].as_string_view();
        if !texts.iter().flatten().any(|text| text.ends_with(' ')) {
            return Ok(arrays[0].clone());
        }
        Ok(Arc::new(StringViewArray::from_iter(texts.iter().map(|text| Some(text?.trim_end_matches(' '))))))
    }))
}

pub(super) fn like(value: Typed, pattern: Typed, escape: Option<char>) -> Result<Typed> {
    let text = Text::common([&value, &pattern])?;
    let collation = text.collation()?;
    let (value, pattern) = (convert::to_text_as(value, &text)?, convert::to_text_as(pattern, &text)?);
    let name = format!("{collation}_like_{}", escape.unwrap_or_default().escape_default());
    let Some(constant) = pattern.constant_text() else {
        let matches = move |text: &[u8], pattern: &[u8]| Like::new(collation, pattern, escape).matches(text);
        let kernel = Kernel::new(name, [value, pattern], Type::Bool);
        return Ok(kernel.strict(move |row| Ok(matches(row.bytes(0), row.bytes(1)).into())));
    };
    let is_plain = !constant.contains('\\') && escape == Some('\\');
    if collation.is_bytewise() && is_plain {
        let like = LikeExpr::new(false, value.expr.into(), pattern.expr.into(), None, false);
        return Ok(Typed::bool(Expr::Like(like)));
    }
    let like = Arc::new(Like::new(collation, constant.as_bytes(), escape));
    let kernel = Kernel::new(name, [value, pattern], Type::Bool).meaning(Meaning::Like(like.clone()));
    Ok(kernel.strict(move |row| Ok(like.matches(row.bytes(0)).into())))
}

/// `value COLLATE name`.
pub(super) fn collate(value: Typed, name: &str) -> Result<Typed> {
    let text = Text::named(name, Coercibility::Explicit);
    text.collation()?;
    let value = convert::to_text(value)?;
    match value.ty.text() {
        Some(own) if own.charset == text.charset && own.is_binary() == text.is_binary() => {
            Ok(Typed { ty: Type::Text(Text { trimmed: own.trimmed.clone(), ..text }), ..value })
        }
        _ => Err(Error::invalid(format!("collation {name} is not valid for {}", value.ty))),
    }
}
