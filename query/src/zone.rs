//! A session's time zone, named as in MySQL: `'+08:00'`, `'Asia/Tokyo'` or `'SYSTEM'`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use arrow::array::timezone::Tz;

const SYSTEM: &str = "SYSTEM";
/// TiDB's range of offsets.
const OFFSET_MINUTES: std::ops::RangeInclusive<i32> = -(12 * 60 + 59)..=14 * 60;

/// A time zone. The default is UTC, so that no answer depends on the host.
#[derive(Clone, Debug)]
pub struct TimeZone {
    name: Arc<str>,
    tz: Tz,
}

impl TimeZone {
    /// Its rules. They print as a name that Arrow's timestamp types take.
    pub fn tz(&self) -> Tz {
        self.tz
    }

    /// Whether it is UTC, under any of its usual names.
    pub fn is_utc(&self) -> bool {
        matches!(self.tz.to_string().as_str(), "UTC" | "Etc/UTC" | "+00:00")
    }
}

impl Default for TimeZone {
    fn default() -> Self {
        Self { name: "UTC".into(), tz: "UTC".parse().expect("UTC is a zone") }
    }
}

impl PartialEq for TimeZone {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for TimeZone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl FromStr for TimeZone {
    /// What would have been taken.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_system = text.eq_ignore_ascii_case(SYSTEM);
        let rules = match is_system {
            true => iana_time_zone::get_timezone().ok(),
            false => offset(text).or_else(|| named(text)),
        };
        let expected = "an offset from '-12:59' to '+14:00', a name such as 'Asia/Tokyo', or 'SYSTEM'";
        let rules = rules.ok_or(expected)?;
        let tz = rules.parse().map_err(|_| expected)?;
        Ok(Self { name: if is_system { SYSTEM.into() } else { rules.into() }, tz })
    }
}

fn named(text: &str) -> Option<String> {
    let mut names = chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name());
    names.find(|name| name.eq_ignore_ascii_case(text)).map(str::to_owned)
}

fn offset(text: &str) -> Option<String> {
    let (sign, rest) = text.split_at_checked(1).filter(|(sign, _)| matches!(*sign, "+" | "-"))?;
    let number = |digits: &str| digits.parse::<u8>().ok().filter(|_| !digits.starts_with('+')).map(i32::from);
    let (hours, minutes) = rest.split_once(':')?;
    let (hours, minutes) = (number(hours)?, number(minutes).filter(|minutes| *minutes < 60)?);
    let total = (hours * 60 + minutes) * if sign == "-" { -1 } else { 1 };
    let sign = if total < 0 { '-' } else { '+' };
    OFFSET_MINUTES.contains(&total).then(|| format!("{sign}{hours:02}:{minutes:02}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zones_are_named_as_in_mysql() {
        let name = |text: &str| text.parse::<TimeZone>().ok().map(|zone| zone.to_string());
        for (text, expected) in
            [("+8:00", "+08:00"), ("-0:00", "+00:00"), ("-12:59", "-12:59"), ("asia/tokyo", "Asia/Tokyo")]
        {
            assert_eq!(name(text).as_deref(), Some(expected));
        }
        for text in ["", "+14:01", "-13:00", "+08", "8:00", "++8:00", "+08:60", "Mars/Olympus", "é"] {
            assert_eq!(name(text), None, "{text}");
        }
    }
}
