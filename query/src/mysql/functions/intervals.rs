//! What takes a unit of time: `DATE_ADD`, `+ INTERVAL`, `TIMESTAMPADD`, `TIMESTAMPDIFF` and `EXTRACT`.

use chrono::{Datelike, Months};
use datafusion::logical_expr::Operator;

use super::{Environment, call};
use crate::mysql::calendar::{self, DAY, HOUR, MINUTE, SECOND, moment};
use crate::mysql::convert::{self, to_date, to_datetime, to_int};
use crate::mysql::decimal::Digits;
use crate::mysql::kernel::{Kernel, Out};
use crate::mysql::text::Text;
use crate::mysql::types::MAX_FSP;
use crate::mysql::{Result, Type, Typed, arithmetic, refuse};

#[derive(Clone, Copy)]
enum Unit {
    Micros(i64),
    Months(i64),
}

impl Unit {
    fn named(name: &str) -> Result<Self> {
        Ok(match name {
            "microsecond" => Self::Micros(1),
            "second" => Self::Micros(SECOND),
            "minute" => Self::Micros(MINUTE),
            "hour" => Self::Micros(HOUR),
            "day" => Self::Micros(DAY),
            "week" => Self::Micros(7 * DAY),
            "month" => Self::Months(1),
            "quarter" => Self::Months(3),
            "year" => Self::Months(12),
            other => return refuse(format!("the unit {}", other.to_uppercase())),
        })
    }

    fn is_whole_days(self) -> bool {
        !matches!(self, Self::Micros(..DAY))
    }

    /// A month later than January 31 is the end of February.
    fn add(self, micros: i128, count: i128) -> Result<Option<i64>> {
        let months = match self {
            Self::Micros(each) => return calendar::checked(micros + count * i128::from(each)),
            Self::Months(each) => count * i128::from(each),
        };
        let moved = u32::try_from(months.abs()).ok().map(Months::new).and_then(|span| match months < 0 {
            true => moment(micros).checked_sub_months(span),
            false => moment(micros).checked_add_months(span),
        });
        moved.map_or(Ok(None), |moved| calendar::checked(calendar::micros(moved).into()))
    }
}

/// Adds `sign` times `count` units. Text gives text, of a date alone if neither it nor the unit has a time.
pub(in crate::mysql) fn add(value: Typed, count: Typed, name: &str, sign: i128) -> Result<Typed> {
    let (unit, count, fsp) = match (Unit::named(name)?, &count.ty) {
        (Unit::Micros(SECOND), Type::Decimal(digits)) if digits.scale <= MAX_FSP => {
            let (fsp, whole) = (digits.scale, digits.whole.min(20));
            (Unit::Micros(1), convert::cast_decimal(count, Digits::new(whole, MAX_FSP))?, fsp)
        }
        (Unit::Micros(SECOND), Type::Decimal(_)) | (_, Type::Float | Type::Double) => {
            return refuse(format!("an interval of {} {}S", count.ty, name.to_uppercase()));
        }
        (Unit::Micros(SECOND), Type::Text(_)) if count.constant().is_none() => {
            return refuse("an interval of SECONDS in text");
        }
        (unit, _) => (unit, to_int(count)?, if name == "microsecond" { MAX_FSP } else { 0 }),
    };
    let kernel = |value, ty| Kernel::new(format!("add_{sign}_{name}"), [value, count], ty);
    let count = move |row: crate::mysql::kernel::Row<'_>| sign * row.digits(1).as_i128();
    Ok(match (value.ty.clone(), unit) {
        (Type::Date, _) if unit.is_whole_days() => kernel(value, Type::Date).strict(move |row| {
            Ok(unit.add(row.int(0) * i128::from(DAY), count(row))?.map(|micros| micros / DAY).into())
        }),
        (ty @ (Type::Null | Type::Date | Type::DateTime(_)), _) => {
            kernel(to_datetime(value)?, Type::DateTime(ty.fsp().max(fsp)))
                .strict(move |row| Ok(unit.add(row.int(0), count(row))?.into()))
        }
        (Type::Text(_) | Type::Int { .. }, _) => kernel(convert::to_text(value)?, Type::Text(Text::LITERAL))
            .strict(move |row| {
                let Some(parsed) = calendar::parse_datetime(row.text(0))? else { return Ok(Out::Null) };
                let text = |micros: i64| match micros % SECOND {
                    _ if !parsed.has_time && unit.is_whole_days() => calendar::date_text(micros.into()),
                    fraction => {
                        calendar::datetime_text(micros.into(), if fraction == 0 { 0 } else { MAX_FSP })
                    }
                };
                Ok(unit.add(parsed.micros.into(), count(row))?.map(text).into())
            }),
        (other, _) => return refuse(format!("adding an interval to {other}")),
    })
}

/// The whole units from `start` to `end`.
pub(in crate::mysql) fn difference(name: &str, start: Typed, end: Typed) -> Result<Typed> {
    let unit = Unit::named(name)?;
    let kernel =
        Kernel::new(format!("{name}s_between"), [to_datetime(start)?, to_datetime(end)?], Type::BIGINT);
    Ok(kernel.strict(move |row| {
        let span = row.int(1) - row.int(0);
        Ok(match unit {
            Unit::Micros(each) => span / i128::from(each),
            Unit::Months(each) => {
                let (early, late) = (moment(row.int(0).min(row.int(1))), moment(row.int(0).max(row.int(1))));
                let months = (late.year() - early.year()) * 12 + late.month() as i32 - early.month() as i32;
                let is_short = (late.day(), late.time()) < (early.day(), early.time());
                span.signum() * i128::from(months - i32::from(is_short)) / i128::from(each)
            }
        }
        .into())
    }))
}

pub(in crate::mysql) fn extract(name: &str, value: Typed, environment: &Environment<'_>) -> Result<Typed> {
    if name == "year_month" {
        let [year, month] = ["year", "month"].map(|part| call(part, vec![value.clone()], environment));
        let hundreds = arithmetic::combine(year?, Operator::Multiply, Typed::int(100))?;
        return arithmetic::combine(hundreds, Operator::Plus, month?);
    }
    match (Unit::named(name)?.is_whole_days(), &value.ty) {
        (true, _) => call(name, vec![to_date(value)?], environment),
        (false, Type::Time(_)) => {
            let sign = call("sign", vec![value.clone()], environment)?;
            arithmetic::combine(call(name, vec![value], environment)?, Operator::Multiply, sign)
        }
        (false, _) => call(name, vec![value], environment),
    }
}
