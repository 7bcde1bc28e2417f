//! Dates and times, between TiDB's packed fields and the integers that we store.
//!
//! A DATE is stored as days since 1970, a DATETIME or TIMESTAMP as microseconds. MySQL also allows values
//! that are on no calendar, such as `0000-00-00` and `2027-04-31`. Those are stored as codes below
//! [`INVALID_BELOW`] that keep every field, so they replicate like any other value. A TIME is stored as
//! microseconds too, which is all that TiDB uses of its nanoseconds.

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime, Timelike};

use crate::Result;
use crate::error::{ensure, error};

/// A stored date or time below this is a code for one that no Arrow type can hold.
pub const INVALID_BELOW: i64 = -(1 << 62);

pub(crate) const NANOS_PER_MICRO: i64 = 1000;
pub(crate) const MICROS_PER_DAY: i64 = 86_400_000_000;
const MICROS_PER_SECOND: u32 = 1_000_000;
const MAX_HOURS: i64 = 838;
const MAX_YEAR: u32 = 9999;

/// The fields of a date and time, which need not be on the calendar.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Fields {
    year: u32,
    month: u32,
    day: u32,
    hour: u32,
    minute: u32,
    second: u32,
    micros: u32,
}

impl Fields {
    #[inline]
    pub fn unpack(packed: u64) -> Result<Self> {
        let bits = |shift: u32, width: u32| (packed >> shift & ((1 << width) - 1)) as u32;
        let (months, micros) = (bits(46, 18), bits(0, 24));
        ensure!(micros < MICROS_PER_SECOND, "a time has {micros} microseconds");
        let (year, month, day) = (months / 13, months % 13, bits(41, 5));
        Ok(Self { year, month, day, hour: bits(36, 5), minute: bits(30, 6), second: bits(24, 6), micros })
    }

    /// Reads the layout that JSON uses.
    pub fn from_core(core: u64) -> Self {
        let bits = |shift: u32, width: u32| (core >> shift & ((1 << width) - 1)) as u32;
        let (year, month, day) = (bits(50, 14), bits(46, 4), bits(41, 5));
        Self {
            year,
            month,
            day,
            hour: bits(36, 5),
            minute: bits(30, 6),
            second: bits(24, 6),
            micros: bits(4, 20),
        }
    }

    /// `2020-05-20`, and if asked ` 20:53:05.250000`.
    pub fn text(self, with_time: bool) -> String {
        let Self { year, month, day, hour, minute, second, micros } = self;
        let date = format!("{year:04}-{month:02}-{day:02}");
        if with_time { format!("{date} {hour:02}:{minute:02}:{second:02}.{micros:06}") } else { date }
    }

    pub fn year(self) -> u32 {
        self.year
    }

    pub fn pack(self) -> u64 {
        let date = u64::from((self.year * 13 + self.month) << 5 | self.day);
        let time = u64::from(self.hour << 12 | self.minute << 6 | self.second);
        (date << 17 | time) << 24 | u64::from(self.micros)
    }

    /// Reads `2020-05-20`, optionally followed by ` 20:53:05.25`.
    pub fn parse(text: &str) -> Option<Self> {
        let (date, time) = text.split_once(' ').unwrap_or((text, "0:0:0"));
        let [year, month, day] = three_numbers(date, '-')?;
        let [hour, minute, second, micros] = parse_clock(time)?;
        (year <= MAX_YEAR && month <= 12 && day <= 31 && hour < 24).then_some(Self {
            year,
            month,
            day,
            hour,
            minute,
            second,
            micros,
        })
    }

    /// The inverse of [`Self::stored_days`] or [`Self::stored_micros`].
    pub fn from_stored(stored: i64, is_date: bool) -> Result<Self> {
        if stored < INVALID_BELOW {
            let code = (stored - i64::MIN).cast_unsigned();
            return Self::unpack(code >> 20 << 24 | code & ((1 << 20) - 1));
        }
        let micros = if is_date { stored.saturating_mul(MICROS_PER_DAY) } else { stored };
        let time = DateTime::from_timestamp_micros(micros)
            .map(|time| time.naive_utc())
            .filter(|time| (0..=MAX_YEAR.cast_signed()).contains(&time.year()))
            .ok_or_else(|| error!("a date is outside the years 0 to {MAX_YEAR}"))?;
        Ok(Self {
            year: time.year().cast_unsigned(),
            month: time.month(),
            day: time.day(),
            hour: time.hour(),
            minute: time.minute(),
            second: time.second(),
            micros: time.nanosecond() / 1000,
        })
    }

    /// The stored form in a DATE column.
    #[inline]
    pub fn stored_days(self) -> i64 {
        let midnight = self.hour | self.minute | self.second | self.micros == 0;
        match self.date() {
            Some(date) if midnight => date.to_epoch_days().into(),
            _ => self.invalid_code(),
        }
    }

    /// The stored form in a DATETIME or TIMESTAMP column.
    #[inline]
    pub fn stored_micros(self) -> i64 {
        match (self.date(), NaiveTime::from_hms_micro_opt(self.hour, self.minute, self.second, self.micros)) {
            (Some(date), Some(time)) => NaiveDateTime::new(date, time).and_utc().timestamp_micros(),
            _ => self.invalid_code(),
        }
    }

    #[inline]
    fn date(self) -> Option<NaiveDate> {
        NaiveDate::from_ymd_opt(self.year.cast_signed(), self.month, self.day)
    }

    /// The packed form takes all 64 bits, but its microseconds need only 20 of their 24.
    fn invalid_code(self) -> i64 {
        i64::MIN + (self.pack() >> 24 << 20 | u64::from(self.micros)).cast_signed()
    }
}

/// The stored form of `2020-05-20` in a DATE column, or else of `2020-05-20 20:53:05.25`, on the calendar or not.
pub fn parse_stored(text: &str, is_date: bool) -> Option<i64> {
    Fields::parse(text).map(if is_date { Fields::stored_days } else { Fields::stored_micros })
}

/// The inverse of [`parse_stored`].
pub fn stored_text(stored: i64, is_date: bool) -> Result<String> {
    Ok(Fields::from_stored(stored, is_date)?.text(!is_date))
}

/// Writes a TIME's microseconds as `-838:59:59.500000`.
pub fn duration_text(micros: i64) -> String {
    let (sign, micros) = (if micros < 0 { "-" } else { "" }, micros.unsigned_abs());
    let (seconds, fraction) = (micros / u64::from(MICROS_PER_SECOND), micros % u64::from(MICROS_PER_SECOND));
    format!("{sign}{:02}:{:02}:{:02}.{fraction:06}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// Reads a TIME such as `-838:59:59.5` as microseconds.
pub fn parse_duration(text: &str) -> Option<i64> {
    let (sign, clock) = text.strip_prefix('-').map_or((1, text), |clock| (-1, clock));
    let [hours, minutes, seconds, micros] = parse_clock(clock)?.map(i64::from);
    (hours <= MAX_HOURS).then(|| (((hours * 60 + minutes) * 60 + seconds) * 1_000_000 + micros) * sign)
}

/// A YEAR that may be given as two digits. Zero is 2000 only as short text.
pub fn full_year(year: i64, is_short_text: bool) -> i64 {
    match year {
        0 if !is_short_text => 0,
        0..70 => year + 2000,
        70..100 => year + 1900,
        _ => year,
    }
}

/// Hours, minutes, seconds and microseconds.
fn parse_clock(text: &str) -> Option<[u32; 4]> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let [hours, minutes, seconds] = three_numbers(whole, ':')?;
    let micros = format!("{fraction:0<6}").parse().ok()?;
    (minutes < 60 && seconds < 60 && fraction.len() <= 6).then_some([hours, minutes, seconds, micros])
}

fn three_numbers(text: &str, separator: char) -> Option<[u32; 3]> {
    text.split(separator).map(|part| part.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}
