//! Dates and times as numbers and as text.
//!
//! A date is its days since 1970, a DATETIME its microseconds, and a TIME a signed span of microseconds. MySQL
//! and TiDB each guess in their own way at odd text, so only the usual forms are read: others are refused.

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, NaiveTime};

use super::types::MAX_FSP;
use super::{Result, refuse};

pub(super) const SECOND: i64 = 1_000_000;
pub(super) const MINUTE: i64 = 60 * SECOND;
pub(super) const HOUR: i64 = 60 * MINUTE;
pub(super) const DAY: i64 = 24 * HOUR;
/// 838:59:59.
const MAX_TIME: i64 = 839 * HOUR - SECOND;

pub(super) fn moment(micros: i128) -> NaiveDateTime {
    DateTime::from_timestamp_micros(micros as i64).unwrap_or_default().naive_utc()
}

/// NULL past the year 9999. Before the year 1, MySQL and TiDB make dates with zeros in them.
pub(super) fn checked(micros: i128) -> Result<Option<i64>> {
    let moment = i64::try_from(micros).ok().and_then(DateTime::from_timestamp_micros);
    match moment.map(|moment| moment.year()) {
        Some(1..=9999) => Ok(Some(micros as i64)),
        Some(0) => refuse("a date in the year 0"),
        _ => Ok(None),
    }
}

pub(super) fn micros(moment: NaiveDateTime) -> i64 {
    moment.and_utc().timestamp_micros()
}

pub(super) fn clamp_time(micros: i128) -> i64 {
    micros.clamp((-MAX_TIME).into(), MAX_TIME.into()) as i64
}

/// The microseconds in the last of `fsp` digits.
pub(super) fn tick(fsp: u8) -> i64 {
    10i64.pow((MAX_FSP - fsp).into())
}

/// Half goes to the later time.
pub(super) fn round(micros: i128, fsp: u8) -> i128 {
    let tick = i128::from(tick(fsp));
    (micros + tick / 2).div_euclid(tick) * tick
}

fn fraction_text(micros: i64, fsp: u8) -> String {
    if fsp == 0 { String::new() } else { format!(".{:01$}", micros / tick(fsp), usize::from(fsp)) }
}

pub(super) fn date_text(micros: i128) -> String {
    moment(micros).date().to_string()
}

pub(super) fn datetime_text(micros: i128, fsp: u8) -> String {
    format!("{} {}", date_text(micros), time_text(micros.rem_euclid(DAY.into()), fsp))
}

pub(super) fn time_text(micros: i128, fsp: u8) -> String {
    let (sign, span) = (if micros < 0 { "-" } else { "" }, micros.unsigned_abs() as i64);
    let (hours, minutes, seconds) = (span / HOUR, span / MINUTE % 60, span / SECOND % 60);
    format!("{sign}{hours:02}:{minutes:02}:{seconds:02}{}", fraction_text(span % SECOND, fsp))
}

/// A date or time that was read from text.
#[derive(Clone, Copy)]
pub(super) struct Parsed {
    pub(super) micros: i64,
    pub(super) has_time: bool,
    pub(super) fsp: u8,
}

fn is_digits(text: &str, lengths: std::ops::RangeInclusive<usize>) -> bool {
    lengths.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The text before a fraction of a second, that fraction in microseconds, and its number of digits.
fn split_fraction(text: &str) -> Option<(&str, i64, u8)> {
    let Some((rest, digits)) = text.rsplit_once('.') else { return Some((text, 0, 0)) };
    let tenths: i64 = is_digits(digits, 1..=9).then(|| format!("{digits:0<7}")[..7].parse().ok())??;
    Some((rest, (tenths + 5) / 10, digits.len().min(MAX_FSP.into()) as u8))
}

/// Year, month, day and perhaps hour, minute and second.
fn datetime_fields(text: &str) -> Option<Vec<&str>> {
    let (date, time) = match text.len() {
        8 | 14 if is_digits(text, 8..=14) => {
            return Some(
                [&text[..4]]
                    .into_iter()
                    .chain((4..text.len()).step_by(2).map(|at| &text[at..at + 2]))
                    .collect(),
            );
        }
        _ => text.split_once([' ', 'T']).unwrap_or((text, "")),
    };
    let mut fields: Vec<_> = date.split(['-', '/']).collect();
    let has_date = fields.len() == 3 && is_digits(fields[0], 4..=4);
    fields.extend(time.split(':').filter(|_| !time.is_empty()));
    (has_date && fields.len() <= 6 && fields[1..].iter().all(|field| is_digits(field, 1..=2)))
        .then_some(fields)
}

/// Reads `2024-02-29`, `2024/2/29 13:05`, `2024-02-29T13:05:09.25` or `20240229130509`. NULL if it is no date.
pub(super) fn parse_datetime(text: &str) -> Result<Option<Parsed>> {
    let text = text.trim_matches(' ');
    if !text.contains(|letter: char| letter.is_ascii_digit()) || text.starts_with(char::is_alphabetic) {
        return Ok(None);
    }
    let fields = split_fraction(text).and_then(|(rest, fraction, fsp)| {
        let fields = datetime_fields(rest).filter(|fields| fsp == 0 || fields.len() == 6)?;
        let numbers: Vec<u32> = fields.iter().map(|field| field.parse().ok()).collect::<Option<_>>()?;
        (!numbers[..3].contains(&0)).then_some((numbers, fraction, fsp))
    });
    let Some((fields, fraction, fsp)) = fields else { return refuse(format!("reading {text:?} as a date")) };
    let at = |position: usize| fields.get(position).copied().unwrap_or(0);
    let date = NaiveDate::from_ymd_opt(at(0) as i32, at(1), at(2));
    let Some((date, time)) = date.zip(NaiveTime::from_hms_opt(at(3), at(4), at(5))) else { return Ok(None) };
    let micros = checked((micros(date.and_time(time)) + fraction).into())?;
    Ok(micros.map(|micros| Parsed { micros, has_time: fields.len() > 3, fsp }))
}

/// Reads `-13:05`, `100:05:09.25`, or the time of `2024-02-29 13:05:09`. NULL if a field is out of range.
pub(super) fn parse_time(text: &str) -> Result<Option<Parsed>> {
    let text = text.trim_matches(' ');
    if text.contains(' ') && text.contains(':') && text.starts_with(|letter: char| letter.is_ascii_digit()) {
        return Ok(parse_datetime(text)?.map(|it| Parsed { micros: it.micros.rem_euclid(DAY), ..it }));
    }
    let fields = split_fraction(text.strip_prefix('-').unwrap_or(text)).and_then(|(rest, fraction, fsp)| {
        let number = |(at, field): (usize, &str)| {
            is_digits(field, 1..=if at == 0 { 3 } else { 2 }).then(|| field.parse().ok())?
        };
        match rest.split(':').enumerate().map(number).collect::<Option<Vec<i64>>>()?[..] {
            [hours, minutes] if fsp == 0 => Some((hours, minutes, 0, 0, 0)),
            [hours, minutes, seconds] => Some((hours, minutes, seconds, fraction, fsp)),
            _ => None,
        }
    });
    let Some((hours @ ..=838, minutes, seconds, fraction, fsp)) = fields else {
        return refuse(format!("reading {text:?} as a time"));
    };
    let span = clamp_time((hours * HOUR + minutes * MINUTE + seconds * SECOND + fraction).into());
    let micros = if text.starts_with('-') { -span } else { span };
    Ok((minutes < 60 && seconds < 60).then_some(Parsed { micros, has_time: true, fsp }))
}

/// The year and number of a date's week. Bit 0 of `mode` starts weeks on Monday, bit 1 counts a week that began
/// in the year before as that year's last, and bit 2 switches the rule for which week is the first.
pub(super) fn week(date: NaiveDate, mode: u32) -> (i32, i64) {
    let (from_monday, spans_years) = (mode & 1 == 1, mode & 2 == 2);
    let needs_four_days = from_monday != (mode & 4 == 4);
    let first_week = |year: i32| {
        let new_year = NaiveDate::from_yo_opt(year, 1).unwrap_or(date);
        let late = i64::from((new_year.weekday().num_days_from_sunday() + 7 - u32::from(from_monday)) % 7);
        let skips = if needs_four_days { late > 3 } else { late > 0 };
        i64::from(new_year.num_days_from_ce()) - late + if skips { 7 } else { 0 }
    };
    let (day, mut year) = (i64::from(date.num_days_from_ce()), date.year());
    if spans_years {
        year += i32::from(day >= first_week(year + 1)) - i32::from(day < first_week(year));
    }
    (year, (day - first_week(year)).div_euclid(7) + 1)
}

/// `DATE_FORMAT`.
pub(super) fn format(moment: NaiveDateTime, pattern: &str) -> String {
    let (mut out, mut letters) = (String::new(), pattern.chars());
    while let Some(letter) = letters.next() {
        let Some(code) = (letter == '%').then(|| letters.next()).flatten() else {
            out.push(letter);
            continue;
        };
        let week = |mode| week(moment.date(), mode);
        out += &match (code, chrono_code(code)) {
            (_, Some(same)) => moment.format(same).to_string(),
            ('D', _) => {
                let suffix = match moment.day() {
                    1 | 21 | 31 => "st",
                    2 | 22 => "nd",
                    3 | 23 => "rd",
                    _ => "th",
                };
                format!("{}{suffix}", moment.day())
            }
            ('U', _) => format!("{:02}", week(0).1),
            ('u', _) => format!("{:02}", week(1).1),
            ('V', _) => format!("{:02}", week(2).1),
            ('v', _) => format!("{:02}", week(3).1),
            ('X', _) => format!("{:04}", week(2).0),
            ('x', _) => format!("{:04}", week(3).0),
            (other, _) => other.into(),
        };
    }
    out
}

/// How `chrono` writes one of MySQL's format codes.
pub(super) fn chrono_code(code: char) -> Option<&'static str> {
    const CODES: [(char, &str); 24] = [
        ('a', "%a"),
        ('b', "%b"),
        ('c', "%-m"),
        ('d', "%d"),
        ('e', "%-d"),
        ('f', "%6f"),
        ('H', "%H"),
        ('h', "%I"),
        ('I', "%I"),
        ('i', "%M"),
        ('j', "%j"),
        ('k', "%-H"),
        ('l', "%-I"),
        ('M', "%B"),
        ('m', "%m"),
        ('p', "%p"),
        ('r', "%I:%M:%S %p"),
        ('S', "%S"),
        ('s', "%S"),
        ('T', "%H:%M:%S"),
        ('W', "%A"),
        ('w', "%w"),
        ('Y', "%Y"),
        ('y', "%y"),
    ];
    CODES.iter().find(|(mysql, _)| *mysql == code).map(|(_, chrono)| *chrono)
}
