//! Guesses at a scan's output, for choosing the order of joins. None is exact, so none answers a query.

use arrow::datatypes::{DataType, Schema, TimeUnit, i256};
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, ScalarValue, Statistics};
use tideline_columnar::scan::{self, Predicate, Value};

use super::keys::Span;

/// The share of rows that one string, float or pattern is taken to match.
const MATCH_SHARE: f64 = 0.1;
/// The share of rows that pass a comparison of which nothing is known.
const COMPARISON_SHARE: f64 = 0.4;
/// The bytes that a string is taken to have.
const STRING_BYTES: usize = 32;

/// What the views of a table hold together.
pub(super) struct Contents {
    pub(super) rows: u64,
    /// The bounds of each column of integers, dates or decimals.
    spans: Vec<Option<Span>>,
    /// About how many values each column has.
    pub(super) distinct: Vec<f64>,
}

impl Contents {
    pub(super) fn new(columns: usize, views: &[scan::Statistics]) -> Self {
        let span = |column: usize| {
            let bounds = views.iter().filter_map(|view| match view.columns[column].bounds {
                Some((Value::Integer(low), Value::Integer(high))) => Some(Span { low, high }),
                _ => None,
            });
            bounds.reduce(Span::hull)
        };
        let (rows, spans) =
            (views.iter().map(|view| view.rows).sum(), Vec::from_iter((0..columns).map(span)));
        let distinct = |(column, span): (usize, &Option<Span>)| {
            let changes: u64 = views.iter().map(|view| view.columns[column].changes).sum();
            span.map_or(u128::MAX, Span::count).min(changes.min(rows).into()).max(1) as f64
        };
        Self { rows, distinct: spans.iter().enumerate().map(distinct).collect(), spans }
    }

    /// Takes values to be evenly spread, and columns to be independent.
    pub(super) fn passing(&self, filter: &[Predicate], schema: &Schema) -> Statistics {
        let rows = (self.rows as f64 * self.share_of_all(filter)).ceil() as usize;
        let column = |(position, field): (usize, &arrow::datatypes::FieldRef)| {
            let mut column = ColumnStatistics::new_unknown();
            if let Some(span) = self.spans[position] {
                let bound =
                    |value| scalar(field.data_type(), value).map_or(Precision::Absent, Precision::Inexact);
                (column.min_value, column.max_value) = (bound(span.low), bound(span.high));
                column.distinct_count = Precision::Inexact(self.distinct[position] as usize);
            }
            column
        };
        let widths =
            schema.fields().iter().map(|field| field.data_type().primitive_width().unwrap_or(STRING_BYTES));
        Statistics {
            num_rows: Precision::Inexact(rows),
            total_byte_size: Precision::Inexact(rows.saturating_mul(widths.sum())),
            column_statistics: schema.fields().iter().enumerate().map(column).collect(),
        }
    }

    fn share_of_all(&self, parts: &[Predicate]) -> f64 {
        // The two bounds of one column are not independent, so each narrows what the other left.
        let mut spans = self.spans.clone();
        let share = |part: &Predicate| match part {
            Predicate::Range { column, .. } if let Some(span) = &mut spans[*column] => {
                let before = std::mem::replace(span, span.passing(*column, part));
                span.count() as f64 / before.count().max(1) as f64
            }
            other => self.share(other),
        };
        parts.iter().map(share).product()
    }

    fn share(&self, predicate: &Predicate) -> f64 {
        let unless = |negated: &bool, share: f64| if *negated { 1.0 - share } else { share };
        match predicate {
            Predicate::Range { column, .. } if self.spans[*column].is_some() => {
                self.share_of_all(std::slice::from_ref(predicate))
            }
            Predicate::Range { low, high, .. } if low == high => MATCH_SHARE,
            Predicate::Range { .. }
            | Predicate::Among { .. }
            | Predicate::Columns { .. }
            | Predicate::Test { .. } => COMPARISON_SHARE,
            Predicate::In { column, values, negated } => {
                let each = self.spans[*column].map_or(MATCH_SHARE, |span| 1.0 / span.count() as f64);
                unless(negated, (each * values.values().len() as f64).min(1.0 - MATCH_SHARE))
            }
            Predicate::IsNull { negated, .. } | Predicate::Like { negated, .. } => {
                unless(negated, MATCH_SHARE)
            }
            Predicate::All(parts) => self.share_of_all(parts),
            Predicate::Any(parts) => parts.iter().map(|part| self.share(part)).sum::<f64>().min(1.0),
        }
    }
}

/// A [`Value::Integer`] as a value of `data_type`, if it is in that type's range.
pub(crate) fn scalar(data_type: &DataType, value: i128) -> Option<ScalarValue> {
    Some(match data_type {
        DataType::Int8 => i8::try_from(value).ok()?.into(),
        DataType::Int16 => i16::try_from(value).ok()?.into(),
        DataType::Int32 => i32::try_from(value).ok()?.into(),
        DataType::Int64 => i64::try_from(value).ok()?.into(),
        DataType::UInt8 => u8::try_from(value).ok()?.into(),
        DataType::UInt16 => u16::try_from(value).ok()?.into(),
        DataType::UInt32 => u32::try_from(value).ok()?.into(),
        DataType::UInt64 => u64::try_from(value).ok()?.into(),
        DataType::Float64 => (value as f64).into(),
        DataType::Date32 => ScalarValue::Date32(Some(value.try_into().ok()?)),
        DataType::Timestamp(TimeUnit::Microsecond, zone) => {
            ScalarValue::TimestampMicrosecond(Some(value.try_into().ok()?), zone.clone())
        }
        DataType::Duration(TimeUnit::Microsecond) => {
            ScalarValue::DurationMicrosecond(Some(value.try_into().ok()?))
        }
        DataType::Decimal128(precision, scale) => ScalarValue::Decimal128(Some(value), *precision, *scale),
        DataType::Decimal256(precision, scale) => {
            ScalarValue::Decimal256(Some(i256::from_i128(value)), *precision, *scale)
        }
        _ => return None,
    })
}
