//! MySQL's binary DECIMAL, to and from a scaled integer.
//!
//! After a precision byte and a scale byte come big-endian groups of nine digits, with a shorter group at
//! either end. A negative number has every byte inverted, and the top bit of the first is always flipped.

use arrow::datatypes::i256;

use crate::Result;
use crate::error::{ensure, error};
use crate::wire::Take;

const GROUP_DIGITS: u8 = 9;
const GROUP_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];
const GROUP_LIMIT: [u32; 10] =
    [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000];
/// Any number of this many digits fits an `i64`.
const I64_DIGITS: u8 = 18;
/// Any number of this many digits fits an `i256`.
const I256_DIGITS: u8 = 76;
/// The most groups in a number of [`I256_DIGITS`].
const MAX_GROUPS: usize = 10;

/// A precision and a scale that is not above it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Shape {
    pub precision: u8,
    pub scale: u8,
}

impl Shape {
    /// The nearest possible shape. A column's shape is only a target: a value that misses it is an error.
    pub fn clamped(precision: i64, scale: i64) -> Self {
        let precision = precision.clamp(1, I256_DIGITS.into());
        Self { precision: precision as u8, scale: scale.clamp(0, precision) as u8 }
    }

    #[inline]
    fn take(input: &mut &[u8]) -> Result<Self> {
        let [precision, scale] = input.array()?;
        let possible = (1..=I256_DIGITS).contains(&precision) && scale <= precision;
        ensure!(possible, "DECIMAL({precision}, {scale}) is impossible");
        Ok(Self { precision, scale })
    }

    /// The number of digits in each group, most significant first.
    #[inline]
    fn groups(self) -> impl Iterator<Item = u8> {
        let (mut integer, mut fraction) = (self.precision - self.scale, self.scale);
        std::iter::from_fn(move || {
            let digits;
            if integer > 0 {
                digits = (integer - 1) % GROUP_DIGITS + 1;
                integer -= digits;
            } else {
                digits = fraction.min(GROUP_DIGITS);
                fraction -= digits;
            }
            (digits > 0).then_some(digits)
        })
    }

    /// Brings a number with `scale` fraction digits to this shape, rounding half away from zero as TiDB does.
    pub fn fit(self, value: i256, scale: u8) -> Result<i256> {
        let rescaled = if scale <= self.scale {
            value.checked_mul(power_of_ten(self.scale - scale))
        } else {
            let unit = power_of_ten(scale - self.scale);
            let half = unit / i256::from(2) * value.signum();
            value.checked_add(half).map(|value| value / unit)
        };
        let limit = power_of_ten(self.precision);
        rescaled
            .filter(|value| -limit < *value && *value < limit)
            .ok_or_else(|| error!("the value does not fit DECIMAL({}, {})", self.precision, self.scale))
    }

    /// Decodes a whole value, which may have been written with another shape, to this one.
    #[inline]
    pub fn decode(self, mut bytes: &[u8]) -> Result<i256> {
        let written = Self::take(&mut bytes)?;
        if written == self && self.precision <= I64_DIGITS {
            let mut value = 0;
            let negative =
                written.read(bytes, |limit, group| value = value * i64::from(limit) + i64::from(group))?;
            return Ok(i256::from(if negative { -value } else { value }));
        }
        self.decode_wide(written, bytes)
    }

    fn decode_wide(self, written: Self, digits: &[u8]) -> Result<i256> {
        let mut value = i256::ZERO;
        let widen = |word| i256::from(i64::from(word));
        let negative = written.read(digits, |limit, group| value = value * widen(limit) + widen(group))?;
        self.fit(if negative { -value } else { value }, written.scale)
    }

    /// Hands each group and its limit to `push`, and returns whether the number is negative.
    #[inline]
    fn read(self, mut input: &[u8], mut push: impl FnMut(u32, u32)) -> Result<bool> {
        let negative = input.first().is_some_and(|first| first & 0x80 == 0);
        let invert = if negative { 0xff } else { 0 };
        let mut sign_bit = 0x80;
        for digits in self.groups().map(usize::from) {
            let mut group = 0;
            for byte in input.bytes(GROUP_BYTES[digits])? {
                group = group << 8 | u32::from(byte ^ invert ^ sign_bit);
                sign_bit = 0;
            }
            ensure!(group < GROUP_LIMIT[digits], "a DECIMAL has {group} in a group of {digits} digits");
            push(GROUP_LIMIT[digits], group);
        }
        ensure!(input.is_empty(), "{} bytes follow a DECIMAL", input.len());
        Ok(negative)
    }

    /// Appends a value that fits this shape.
    pub fn encode(self, value: i256, out: &mut Vec<u8>) {
        let mut groups = [(0, 0); MAX_GROUPS];
        let count =
            groups.iter_mut().zip(self.groups()).map(|(slot, digits)| slot.0 = usize::from(digits)).count();
        let mut rest = value.wrapping_abs();
        for (digits, group) in groups[..count].iter_mut().rev() {
            (rest, *group) = divide(rest, GROUP_LIMIT[*digits]);
        }
        out.extend([self.precision, self.scale]);
        let first = out.len();
        for &(digits, group) in &groups[..count] {
            let group = if value.is_negative() { !group } else { group };
            out.extend_from_slice(&group.to_be_bytes()[size_of::<u32>() - GROUP_BYTES[digits]..]);
        }
        out[first] ^= 0x80;
    }
}

/// Passes over one value.
pub fn skip(input: &mut &[u8]) -> Result<()> {
    let len = Shape::take(input)?.groups().map(|digits| GROUP_BYTES[usize::from(digits)]).sum();
    input.bytes(len).map(drop)
}

/// Reads text such as `-12.50` as an integer and its number of fraction digits.
pub fn parse(text: &str) -> Option<(i256, u8)> {
    let (integer, fraction) = text.split_once('.').unwrap_or((text, ""));
    let scale = u8::try_from(fraction.len()).ok().filter(|&scale| scale <= I256_DIGITS)?;
    Some((i256::from_string(&format!("{integer}{fraction}"))?, scale))
}

fn power_of_ten(exponent: u8) -> i256 {
    i256::from(10).wrapping_pow(exponent.into())
}

/// Quotient and remainder, without a 256-bit division for the numbers that nearly every table holds.
#[inline]
fn divide(value: i256, by: u32) -> (i256, u32) {
    let by = i64::from(by);
    match value.to_i128().and_then(|value| i64::try_from(value).ok()) {
        Some(small) => (i256::from(small / by), (small % by) as u32),
        None => (value / i256::from(by), (value % i256::from(by)).as_i128() as u32),
    }
}
