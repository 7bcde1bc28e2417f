//! Functions of dates and times.

use arrow::array::timezone::Tz;
use chrono::{Datelike, LocalResult, Months, NaiveDate, NaiveDateTime, NaiveTime, TimeZone as _};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::lit;

use super::{Call, Entry, intervals};
use crate::mysql::calendar::{self, DAY, HOUR, MINUTE, SECOND, moment};
use crate::mysql::convert::{self, to_date, to_datetime, to_int, to_text, to_time};
use crate::mysql::decimal::Digits;
use crate::mysql::kernel::{Kernel, Out};
use crate::mysql::text::Text;
use crate::mysql::types::MAX_FSP;
use crate::mysql::{Result, Type, Typed, refuse};
use crate::{Error, TimeZone};

/// `TO_DAYS('1970-01-01')`.
const EPOCH_DAYS: i128 = 719_528;
/// The end of `UNIX_TIMESTAMP`'s range, early in the year 3001.
const MAX_UNIX_MICROS: i128 = 32_536_771_199_999_999;
const TEXT: Type = Type::Text(Text::LITERAL);

pub(super) const FUNCTIONS: &[Entry] = &[
    ("now current_timestamp localtime localtimestamp utc_timestamp", 0..=1, now),
    ("curdate current_date utc_date", 0..=0, |call| to_date(now(call)?)),
    ("curtime current_time utc_time", 0..=1, |call| to_time(now(call)?)),
    ("date", 1..=1, |call| to_date(call.arg(0))),
    ("time", 1..=1, |call| to_time(call.arg(0))),
    ("timestamp", 1..=1, |call| to_datetime(call.arg(0))),
    ("year", 1..=1, |call| of_date(call, Type::INT, |date| date.year().into())),
    ("quarter", 1..=1, |call| of_date(call, Type::INT, |date| date.quarter().into())),
    ("month", 1..=1, |call| of_date(call, Type::INT, |date| date.month().into())),
    ("day dayofmonth", 1..=1, |call| of_date(call, Type::INT, |date| date.day().into())),
    ("dayofyear", 1..=1, |call| of_date(call, Type::INT, |date| date.ordinal().into())),
    ("dayofweek", 1..=1, |call| of_date(call, Type::INT, |date| date.weekday().number_from_sunday().into())),
    ("weekday", 1..=1, |call| of_date(call, Type::INT, |date| date.weekday().num_days_from_monday().into())),
    ("weekofyear", 1..=1, |call| of_date(call, Type::INT, |date| date.iso_week().week().into())),
    ("dayname", 1..=1, |call| of_date(call, TEXT, |date| date.format("%A").to_string().into())),
    ("monthname", 1..=1, |call| of_date(call, TEXT, |date| date.format("%B").to_string().into())),
    ("to_days", 1..=1, |call| of_date(call, Type::INT, |date| (days(date) + EPOCH_DAYS).into())),
    ("last_day", 1..=1, |call| {
        of_date(call, Type::Date, |date| {
            date.with_day(1).map(|first| days(first + Months::new(1)) - 1).into()
        })
    }),
    ("week yearweek", 1..=2, week),
    ("hour", 1..=1, |call| of_time(call, |span| span.abs() / HOUR)),
    ("minute", 1..=1, |call| of_time(call, |span| span.abs() / MINUTE % 60)),
    ("second", 1..=1, |call| of_time(call, |span| span.abs() / SECOND % 60)),
    ("microsecond", 1..=1, |call| of_time(call, |span| span.abs() % SECOND)),
    ("time_to_sec", 1..=1, |call| of_time(call, |span| span / SECOND)),
    ("sec_to_time", 1..=1, |call| {
        let (micros, fsp) = seconds(call)?;
        Ok(Kernel::new(call.name, [micros], Type::Time(fsp))
            .strict(|row| Ok(calendar::clamp_time(row.digits(0).as_i128()).into())))
    }),
    ("from_days", 1..=1, |call| {
        Ok(Kernel::new(call.name, call.rest(0, to_int)?, Type::Date).strict(|row| match row.int(0) {
            number @ 366..=3_652_424 => Ok((number - EPOCH_DAYS).into()),
            other => refuse(format!("FROM_DAYS({other}), which is no date,")),
        }))
    }),
    ("makedate", 2..=2, make_date),
    ("datediff", 2..=2, |call| {
        Ok(Kernel::new(call.name, call.rest(0, to_date)?, Type::INT)
            .strict(|row| Ok((row.int(0) - row.int(1)).into())))
    }),
    ("timediff", 2..=2, time_difference),
    ("adddate", 2..=2, |call| intervals::add(call.arg(0), call.arg(1), "day", 1)),
    ("subdate", 2..=2, |call| intervals::add(call.arg(0), call.arg(1), "day", -1)),
    ("date_format", 2..=2, |call| format(call.arg(0), call.arg(1))),
    ("str_to_date", 2..=2, read),
    ("unix_timestamp", 0..=1, unix_timestamp),
    ("from_unixtime", 1..=2, from_unix_time),
    ("convert_tz", 3..=3, convert_zone),
];

fn days(date: NaiveDate) -> i128 {
    (calendar::micros(date.and_time(NaiveTime::MIN)) / DAY).into()
}

fn date(days: i128) -> NaiveDate {
    moment(days * i128::from(DAY)).date()
}

fn of_date(call: &Call<'_>, ty: Type, body: fn(NaiveDate) -> Out<'static>) -> Result<Typed> {
    Ok(Kernel::new(call.name, call.rest(0, to_date)?, ty).strict(move |row| Ok(body(date(row.int(0))))))
}

fn of_time(call: &Call<'_>, body: fn(i64) -> i64) -> Result<Typed> {
    Ok(Kernel::new(call.name, call.rest(0, to_time)?, Type::INT)
        .strict(move |row| Ok(body(row.int(0) as i64).into())))
}

/// A number of digits of a second.
pub(in crate::mysql) fn fsp(digits: i128) -> Result<u8> {
    let fsp = u8::try_from(digits).ok().filter(|fsp| *fsp <= MAX_FSP);
    fsp.ok_or_else(|| Error::invalid(format!("a second has at most {MAX_FSP} digits, not {digits}")))
}

fn now(call: &Call<'_>) -> Result<Typed> {
    let (fsp, now) = (fsp(call.constant(0)?)?, call.environment.now());
    let local = now.with_timezone(&call.environment.settings.time_zone.tz()).naive_local();
    let micros = calendar::micros(if call.name.starts_with("utc") { now.naive_utc() } else { local });
    let value = ScalarValue::TimestampMicrosecond(Some(micros - micros % calendar::tick(fsp)), None);
    Ok(Typed::new(lit(value), Type::DateTime(fsp)))
}

fn week(call: &Call<'_>) -> Result<Typed> {
    let with_year = call.name == "yearweek";
    let mode = (call.constant(1)? & 7) as u32 | if with_year { 2 } else { 0 };
    Ok(Kernel::new(format!("{}_{mode}", call.name), [to_date(call.arg(0))?], Type::INT).strict(move |row| {
        let (year, week) = calendar::week(date(row.int(0)), mode);
        Ok((week + if with_year { i64::from(year) * 100 } else { 0 }).into())
    }))
}

fn make_date(call: &Call<'_>) -> Result<Typed> {
    Ok(Kernel::new(call.name, call.rest(0, to_int)?, Type::Date).strict(|row| {
        let year = match row.int(0) {
            short @ 0..70 => short + 2000,
            short @ 70..100 => short + 1900,
            year @ 100..=9999 if row.int(1) > 0 => year,
            _ => return Ok(Out::Null),
        };
        let day = NaiveDate::from_yo_opt(year as i32, 1).map_or(0, days) + row.int(1) - 1;
        Ok(calendar::checked(day * i128::from(DAY))?.filter(|_| row.int(1) > 0).map(|_| day).into())
    }))
}

fn time_difference(call: &Call<'_>) -> Result<Typed> {
    let is_time = |arg: &Typed| {
        matches!(arg.ty, Type::Time(_)) || arg.constant_text().is_some_and(|text| !text.trim().contains(' '))
    };
    let is_moment =
        |arg: &Typed| matches!(arg.ty, Type::DateTime(_)) || (arg.constant_text().is_some() && !is_time(arg));
    let args = match () {
        () if call.args.iter().all(is_time) => call.rest(0, to_time)?,
        () if call.args.iter().all(is_moment) => call.rest(0, to_datetime)?,
        () => return refuse(format!("TIMEDIFF of {} and {}", call.args[0].ty, call.args[1].ty)),
    };
    let ty = Type::Time(args[0].ty.fsp().max(args[1].ty.fsp()));
    Ok(Kernel::new(call.name, args, ty)
        .strict(|row| Ok(calendar::clamp_time(row.int(0) - row.int(1)).into())))
}

fn format(value: Typed, pattern: Typed) -> Result<Typed> {
    let kernel = Kernel::new("date_format", [to_datetime(value)?, to_text(pattern)?], TEXT);
    Ok(kernel.strict(|row| match row.text(1) {
        "" => refuse("an empty date format"),
        pattern => Ok(calendar::format(moment(row.int(0)), pattern).into()),
    }))
}

/// `STR_TO_DATE`, for patterns with a whole date. Text that fits only in part is refused, as the rules are loose.
fn read(call: &Call<'_>) -> Result<Typed> {
    let pattern = call.args[1].constant_text().unwrap_or_default();
    let (mut theirs, mut codes, mut letters) = (String::new(), String::new(), pattern.chars());
    while let Some(letter) = letters.next() {
        match (letter == '%').then(|| letters.next()).flatten() {
            Some(code) if "YmcbMdeHkisST".contains(code) => {
                theirs += calendar::chrono_code(code).unwrap_or_default();
                codes.push(code);
            }
            Some(code) => return refuse(format!("%{code} in STR_TO_DATE")),
            None => theirs.push(letter),
        }
    }
    let has = |any: &str| codes.contains(|code| any.contains(code));
    if !(has("Y") && has("mcbM") && has("de")) || (has("HkisS") && !(has("Hk") && has("i"))) {
        return refuse("STR_TO_DATE without a constant pattern of a whole date");
    }
    let has_time = has("HkT");
    let moment = Kernel::new(call.name, call.rest(0, to_text)?, Type::DateTime(0)).strict(move |row| {
        let text = row.text(0);
        let parsed = match has_time {
            true => NaiveDateTime::parse_from_str(text, &theirs),
            false => NaiveDate::parse_from_str(text, &theirs).map(|date| date.and_time(NaiveTime::MIN)),
        };
        match parsed {
            Ok(moment)
                if (1000..=9999).contains(&moment.year())
                    && moment.and_utc().timestamp_subsec_nanos() == 0 =>
            {
                Ok(calendar::micros(moment).into())
            }
            _ if !text.contains(|letter: char| letter.is_ascii_digit()) => Ok(Out::Null),
            _ => refuse(format!("STR_TO_DATE of {text:?}, which does not fit its pattern,")),
        }
    });
    if has_time { Ok(moment) } else { to_date(moment) }
}

/// The first argument, a number of seconds, as a decimal of microseconds, and its digits after the point.
fn seconds(call: &Call<'_>) -> Result<(Typed, u8)> {
    let fsp = call.args[0].ty.digits().map_or(MAX_FSP, |digits| digits.shown.min(MAX_FSP));
    let rounded = convert::cast_decimal(call.arg(0), Digits::new(20, fsp))?;
    Ok((rounded.widened(Type::Decimal(Digits::new(20, MAX_FSP))), fsp))
}

fn to_utc(zone: Tz, micros: i128) -> Result<i128> {
    match zone.from_local_datetime(&moment(micros)) {
        LocalResult::Single(instant) => Ok(instant.timestamp_micros().into()),
        _ => refuse(format!("{}, which {zone} skips or has twice,", moment(micros))),
    }
}

fn from_utc(zone: Tz, micros: i128) -> i128 {
    calendar::micros(zone.from_utc_datetime(&moment(micros)).naive_local()).into()
}

fn unix_timestamp(call: &Call<'_>) -> Result<Typed> {
    let Some(value) = call.args.first() else { return Ok(Typed::int(call.environment.now().timestamp())) };
    let is_given = Typed::bool(value.expr.clone().is_not_null());
    let (value, zone) = (to_datetime(value.clone())?, call.environment.settings.time_zone.tz());
    let fsp = value.ty.fsp();
    let ty = if fsp == 0 {
        Type::Int { unsigned: false, digits: 11 }
    } else {
        Type::Decimal(Digits::new(11, fsp))
    };
    Ok(Kernel::new(call.name, [value, is_given], ty).lenient(move |row| {
        if row.is_null(0) {
            // TiDB gives 0 or NULL, by the type.
            return if row.int(1) == 0 {
                Ok(Out::Null)
            } else {
                refuse("UNIX_TIMESTAMP of text that is no date")
            };
        }
        let micros = Some(to_utc(zone, row.int(0))?)
            .filter(|micros| (SECOND.into()..=MAX_UNIX_MICROS).contains(micros));
        Ok((micros.unwrap_or(0) / i128::from(calendar::tick(fsp))).into())
    }))
}

fn from_unix_time(call: &Call<'_>) -> Result<Typed> {
    let ((micros, fsp), zone) = (seconds(call)?, call.environment.settings.time_zone.tz());
    let moment = Kernel::new(call.name, [micros], Type::DateTime(fsp)).strict(move |row| {
        let micros = row.digits(0).as_i128();
        Ok((0..=MAX_UNIX_MICROS).contains(&micros).then(|| from_utc(zone, micros)).into())
    });
    if call.args.len() > 1 { format(moment, call.arg(1)) } else { Ok(moment) }
}

fn convert_zone(call: &Call<'_>) -> Result<Typed> {
    let zone = |arg: &Typed| match arg.constant_text().map(str::parse::<TimeZone>) {
        Some(Ok(zone)) => Ok(zone.tz()),
        _ => refuse("CONVERT_TZ with a zone that is not a constant and known"),
    };
    let (from, to, value) = (zone(&call.args[1])?, zone(&call.args[2])?, to_datetime(call.arg(0))?);
    let ty = value.ty.clone();
    Ok(Kernel::new(call.name, [value, call.arg(1), call.arg(2)], ty).strict(move |row| {
        match to_utc(from, row.int(0))? {
            micros @ 1_000_000..=MAX_UNIX_MICROS => Ok(from_utc(to, micros).into()),
            _ => refuse("CONVERT_TZ outside the years 1970 to 3000"),
        }
    }))
}
