//! When a statement reads: now, at a time that it names, or at any time in a range.
//!
//! A time is a TSO, as a number or a string, or a date and time in the session's zone.

use std::ops::RangeInclusive;
use std::time::Duration;

use arrow::array::AsArray;
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::datatypes::{DataType, TimeUnit, TimestampMicrosecondType};
use chrono::TimeZone as _;
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::Expr;
use tideline_safets::Timestamp;

use crate::session::Scope;
use crate::sql::AsOf;
use crate::{Engine, Error, TimeZone};

pub(crate) enum Moment {
    /// After every commit that has been acknowledged.
    Now,
    At(Timestamp),
    Within(RangeInclusive<Timestamp>),
}

impl Moment {
    /// What a clause asks for at this instant.
    pub(crate) fn of(as_of: &AsOf, scope: &Scope, engine: &Engine) -> Result<Self, Error> {
        let evaluate = |expr: &Expr| {
            let value = engine.constant(expr, scope)?;
            timestamp(&value, &scope.settings.time_zone, engine.replica().now()).ok_or_else(|| {
                Error::invalid(format!("AS OF TIMESTAMP takes a date and time, or a TSO, not {value}"))
            })
        };
        match as_of {
            AsOf::Exactly(time) => evaluate(time).map(Self::At),
            AsOf::Between(bounds) => match evaluate(&bounds[0])?..=evaluate(&bounds[1])? {
                range if range.is_empty() => {
                    Err(Error::invalid("TIDB_BOUNDED_STALENESS takes the earlier time first"))
                }
                range => Ok(Self::Within(range)),
            },
        }
    }
}

fn timestamp(value: &ScalarValue, zone: &TimeZone, now: Timestamp) -> Option<Timestamp> {
    let since_1970 = |micros: i64| Timestamp::at(Duration::from_micros(micros.max(0).unsigned_abs()));
    if value.is_null() {
        return None;
    }
    match value.data_type() {
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => {
            let text = value.try_as_str()??.trim();
            let time = || string_to_datetime(&zone.tz(), text).ok();
            text.parse().ok().map(Timestamp).or_else(|| Some(since_1970(time()?.timestamp_micros())))
        }
        DataType::Timestamp(_, Some(zone)) => {
            let micros = value.cast_to(&DataType::Timestamp(TimeUnit::Microsecond, Some(zone))).ok()?;
            Some(since_1970(micros.to_array().ok()?.as_primitive::<TimestampMicrosecondType>().value(0)))
        }
        DataType::Timestamp(_, None) | DataType::Date32 => {
            let micros = value.cast_to(&DataType::Timestamp(TimeUnit::Microsecond, None)).ok()?;
            let clock =
                micros.to_array().ok()?.as_primitive::<TimestampMicrosecondType>().value_as_datetime(0)?;
            let times = zone.tz().from_local_datetime(&clock).map(|time| since_1970(time.timestamp_micros()));
            // When clocks go back an hour comes twice. It means the later one, once that has come.
            times.latest().filter(|latest| latest.before(Duration::from_secs(60)) <= now).or(times.earliest())
        }
        _ => value.to_string().parse().ok().map(Timestamp),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_a_tso_or_a_clock_reading_in_the_session_zone() {
        // 2021-10-31 00:30 UTC. In Berlin that is 02:30, which came again an hour later.
        let first: u64 = 1_635_640_200;
        let at = |seconds| Timestamp::at(Duration::from_secs(seconds));
        let micros = |seconds: u64| Some(seconds.cast_signed() * 1_000_000);
        let twice = ScalarValue::TimestampMicrosecond(micros(first + 7200), None);
        let zone = "Europe/Berlin".parse().unwrap();
        for (value, now, expected) in [
            (ScalarValue::from(at(first).0), 0, Some(at(first))),
            (at(first).to_string().into(), 0, Some(at(first))),
            ("2021-10-31 01:30:00".into(), 0, Some(at(first - 3600))),
            (ScalarValue::TimestampMicrosecond(micros(first), Some("UTC".into())), 0, Some(at(first))),
            (twice.clone(), first + 5, Some(at(first))),
            (twice, first + 3605, Some(at(first + 3600))),
            ("1901-01-01".into(), 0, Some(Timestamp::ZERO)),
            ("yesterday".into(), 0, None),
            ((-1).into(), 0, None),
            (ScalarValue::Null, 0, None),
        ] {
            assert_eq!(timestamp(&value, &zone, at(now)), expected, "{value}");
        }
    }
}
