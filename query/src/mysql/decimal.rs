//! Exact numbers: their digits without the point, in 256 bits, and the scale that their type gives them.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, i256};
use datafusion::common::ScalarValue;

/// The most digits after the point that a result shows.
pub(super) const MAX_SCALE: u8 = 30;
/// The most digits that a type can be declared with.
pub(super) const MAX_PRECISION: u8 = 65;
const TEN: i256 = i256::from_i128(10);

/// The size of a decimal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Digits {
    /// Before the point.
    pub(super) whole: u8,
    /// After the point.
    pub(super) scale: u8,
    /// How many of those the user sees. A quotient carries more, so that `1 / 3 * 3` is `1.0000`.
    pub(super) shown: u8,
    /// The fewest that TiDB may hold after the point. A `CASE` passes on each branch's value with its own.
    pub(super) least_scale: u8,
}

impl Digits {
    pub(super) fn new(whole: u8, scale: u8) -> Self {
        Self::carrying(whole, scale, scale)
    }

    /// A value with more digits in all than Arrow holds is an error when it is computed.
    pub(super) fn carrying(whole: u8, scale: u8, shown: u8) -> Self {
        let scale = scale.min(DECIMAL256_MAX_PRECISION);
        Self {
            whole: whole.min(DECIMAL256_MAX_PRECISION - scale),
            scale,
            shown: shown.min(MAX_SCALE),
            least_scale: scale,
        }
    }

    pub(super) fn precision(self) -> u8 {
        (self.whole + self.scale).max(1)
    }

    /// What holds the values of both.
    pub(super) fn hull(self, other: Self) -> Self {
        Self::carrying(self.whole.max(other.whole), self.scale.max(other.scale), self.shown.max(other.shown))
    }

    pub(super) fn data_type(self) -> DataType {
        match self.precision() {
            narrow @ ..=DECIMAL128_MAX_PRECISION => DataType::Decimal128(narrow, self.scale as i8),
            wide => DataType::Decimal256(wide, self.scale as i8),
        }
    }
}

/// What becomes of digits that are dropped.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rounding {
    /// Half goes away from zero.
    Nearest,
    TowardZero,
    Floor,
    Ceiling,
}

pub(super) fn power(exponent: u32) -> Option<i256> {
    10i128.checked_pow(exponent).map(i256::from_i128).or_else(|| TEN.checked_pow(exponent))
}

/// Multiplies by 10 to the `places`, which may be negative. `None` if that overflows.
pub(super) fn shift(value: i256, places: i32, rounding: Rounding) -> Option<i256> {
    if places >= 0 || value == i256::ZERO {
        return if value == i256::ZERO { Some(value) } else { value.checked_mul(power(places as u32)?) };
    }
    let Some(unit) = power(places.unsigned_abs()) else { return Some(i256::ZERO) };
    let (kept, dropped) = (value / unit, value % unit);
    let moves = match rounding {
        Rounding::Nearest => dropped.wrapping_abs() >= unit - dropped.wrapping_abs(),
        Rounding::TowardZero => false,
        Rounding::Floor => dropped.is_negative(),
        Rounding::Ceiling => dropped.is_positive(),
    };
    Some(if moves { kept + value.signum() } else { kept })
}

/// `dividend` times 10 to the `places`, over `divisor`, toward zero. `None` if that overflows.
pub(super) fn divide(dividend: i256, divisor: i256, places: u32) -> Option<i256> {
    if let Some(scaled) = power(places).and_then(|factor| dividend.checked_mul(factor)) {
        return scaled.checked_div(divisor);
    }
    let (mut quotient, mut rest) = (dividend.checked_div(divisor)?, dividend % divisor);
    for _ in 0..places {
        rest = rest.checked_mul(TEN)?;
        (quotient, rest) = (quotient.checked_mul(TEN)?.checked_add(rest / divisor)?, rest % divisor);
    }
    Some(quotient)
}

pub(super) fn to_text(value: i256, scale: u8) -> String {
    let (sign, scale) = (if value.is_negative() { "-" } else { "" }, usize::from(scale));
    let digits = format!("{:0>width$}", value.wrapping_abs().to_string(), width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    format!("{sign}{whole}{}{fraction}", if scale > 0 { "." } else { "" })
}

/// The nearest float.
pub(super) fn to_real(value: i256, scale: u8) -> f64 {
    match value.to_i128() {
        // Both are exact as floats, so their quotient is rounded once.
        Some(small) if small.unsigned_abs() < 1 << f64::MANTISSA_DIGITS && scale <= 22 => {
            small as f64 / 10i128.pow(scale.into()) as f64
        }
        _ => to_text(value, scale).parse().expect("digits are a float"),
    }
}

/// The longest start of `text`, after blanks, that is a number such as `-1.5e3`. It may be empty.
pub(super) fn numeric_prefix(text: &str) -> &str {
    let text = text.trim_ascii_start();
    let skip = |at: usize, among: &[u8]| {
        at + usize::from(text.as_bytes().get(at).is_some_and(|it| among.contains(it)))
    };
    let digits = |at: usize| at + text.as_bytes()[at..].iter().take_while(|it| it.is_ascii_digit()).count();
    let end = digits(skip(digits(skip(0, b"+-")), b"."));
    if !text[..end].contains(|letter: char| letter.is_ascii_digit()) {
        return "";
    }
    let exponent = skip(skip(end, b"eE"), b"+-");
    &text[..if skip(end, b"eE") > end && digits(exponent) > exponent { digits(exponent) } else { end }]
}

/// A [`numeric_prefix`], rounded to `scale`. `None` if it is too large.
pub(super) fn parse(number: &str, scale: u8) -> Option<i256> {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let whole = mantissa.split('.').next()?.bytes().filter(u8::is_ascii_digit).count();
    // One digit more than is wanted, to round by.
    let wanted = whole as i64 + i64::from(exponent.parse::<i16>().ok()?) + i64::from(scale) + 1;
    let digits = mantissa.bytes().filter(u8::is_ascii_digit).chain(std::iter::repeat(b'0'));
    let value = digits.take(wanted.max(0) as usize).try_fold(i256::ZERO, |value, digit| {
        value.checked_mul(TEN)?.checked_add(i256::from_i128((digit - b'0').into()))
    })?;
    shift(if mantissa.starts_with('-') { -value } else { value }, -1, Rounding::Nearest)
}

/// A number written with no exponent, as a constant of just its size. `None` if it is too long.
pub(super) fn literal(number: &str) -> Option<(ScalarValue, Digits)> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let whole = whole.trim_start_matches(['+', '-', '0']).len();
    if whole + fraction.len() > MAX_PRECISION.into() || fraction.len() > MAX_SCALE.into() {
        return None;
    }
    let digits = Digits::new(whole as u8, fraction.len() as u8);
    let value = parse(number, digits.scale)?;
    let value = match digits.data_type() {
        DataType::Decimal128(precision, scale) => ScalarValue::Decimal128(value.to_i128(), precision, scale),
        _ => ScalarValue::Decimal256(Some(value), digits.precision(), digits.scale as i8),
    };
    Some((value, digits))
}
