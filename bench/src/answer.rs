//! Results as text, so that those of different engines can be compared.
//!
//! Engines agree to the last digit on integers, and on decimals of one scale. They divide with different
//! precision, so `25.522005` agrees with `25.522005853257337`: the shorter number is right to its last digit.

use anyhow::{Result, ensure};
use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};

/// A number with more digits than this after the point is taken for a float.
const MAX_DECIMAL_SCALE: usize = 8;
/// A quotient of decimals with two digits after the point has four more.
const MIN_QUOTIENT_SCALE: usize = 6;
/// The error allowed between floats, which depend on the order of addition.
const RELATIVE_ERROR: f64 = 1e-12;

/// Rows of cells. A null is `NULL`.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
pub struct Answer(pub Vec<Vec<String>>);

impl Answer {
    /// The text of each cell, as Arrow displays it.
    pub fn from_batches(batches: &[RecordBatch]) -> Result<Self> {
        let options = FormatOptions::new().with_null("NULL");
        let mut rows = Vec::new();
        for batch in batches {
            let columns = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
            let columns = columns.collect::<Result<Vec<_>, _>>()?;
            for row in 0..batch.num_rows() {
                let cells = columns.iter().map(|column| column.value(row).try_to_string());
                rows.push(cells.collect::<Result<_, _>>()?);
            }
        }
        Ok(Self(rows))
    }

    /// Each row, with `|` between its cells.
    pub fn lines(&self) -> Vec<String> {
        self.0.iter().map(|row| row.join("|")).collect()
    }

    /// Fails at the first row that does not agree with `expected`.
    pub fn check(&self, expected: &Self) -> Result<()> {
        self.check_with(expected, |_, cell, expected| cells_agree(cell, expected))
    }

    /// Like [`Self::check`], against an engine that cuts a decimal quotient off where others round it.
    pub fn check_truncated(&self, expected: &Self) -> Result<()> {
        self.check_with(expected, |_, cell, expected| {
            cells_agree(cell, expected) || is_rounded_up(cell, expected)
        })
    }

    /// Like [`Self::check`], where `agree` judges a column's index, its cell and the expected cell.
    pub(crate) fn check_with(
        &self,
        expected: &Self,
        agree: impl Fn(usize, &str, &str) -> bool,
    ) -> Result<()> {
        for (index, (row, expected)) in self.0.iter().zip(&expected.0).enumerate() {
            let same = row.len() == expected.len()
                && row.iter().zip(expected).enumerate().all(|(column, (a, b))| agree(column, a, b));
            ensure!(same, "row {} is {row:?} instead of {expected:?}", index + 1);
        }
        ensure!(self.0.len() == expected.0.len(), "{} rows instead of {}", self.0.len(), expected.0.len());
        Ok(())
    }
}

pub(crate) fn cells_agree(a: &str, b: &str) -> bool {
    let (Ok(x), Ok(y)) = (a.parse::<f64>(), b.parse::<f64>()) else { return a == b };
    let scale = |number: &str| number.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    if scale(a) == scale(b) && scale(a) <= MAX_DECIMAL_SCALE {
        return a == b;
    }
    let last_digit = match scale(a).min(scale(b)) {
        0 => 0.0,
        digits => 0.1f64.powf(digits as f64),
    };
    (x - y).abs() <= last_digit.max(x.abs() * RELATIVE_ERROR)
}

/// Whether two quotients have one scale, and the first is further from zero by one in the last digit.
fn is_rounded_up(rounded: &str, truncated: &str) -> bool {
    let parts = |number: &str| {
        let (whole, fraction) = number.split_once('.').filter(|parts| parts.1.len() >= MIN_QUOTIENT_SCALE)?;
        Some((fraction.len(), format!("{whole}{fraction}").parse::<i128>().ok()?))
    };
    parts(rounded).is_some_and(|(scale, digits)| parts(truncated) == Some((scale, digits - digits.signum())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_agree_to_the_last_digit_of_the_shorter() {
        for (a, b, agree) in [
            ("25.522005", "25.522005853257337", true),
            ("25.522004", "25.522005853257337", false),
            ("38273.129734621674", "38273.129734621675", true),
            ("56586554400.73", "56586554400.74", false),
            ("9007199254740992", "9007199254740993", false),
            ("17", "17.00", true),
            ("17", "17.40", false),
            ("NULL", "0", false),
        ] {
            assert_eq!((cells_agree(a, b), cells_agree(b, a)), (agree, agree), "{a} and {b}");
        }
    }

    #[test]
    fn a_truncated_quotient_is_at_most_one_digit_nearer_to_zero() {
        let answer = |cell: &str| Answer(vec![vec![cell.to_owned()]]);
        for (rounded, truncated, agree) in [
            ("26.169492", "26.169491", true),
            ("-26.169492", "-26.169491", true),
            ("26.169491", "26.169492", false),
            ("26.169493", "26.169491", false),
            ("26.17", "26.16", false),
        ] {
            assert_eq!(answer(rounded).check_truncated(&answer(truncated)).is_ok(), agree, "{rounded}");
            assert!(answer(rounded).check(&answer(truncated)).is_err());
        }
    }

    #[test]
    fn a_missing_row_or_cell_is_a_difference() {
        let answer = |rows: usize, cells: usize| Answer(vec![vec!["1".to_owned(); cells]; rows]);
        assert!(answer(2, 2).check(&answer(2, 2)).is_ok());
        assert!(answer(1, 2).check(&answer(2, 2)).is_err());
        assert!(answer(2, 1).check(&answer(2, 2)).is_err());
    }
}
