//! Aggregate functions, each made of DataFusion's own with conversions before and after.
//!
//! `AVG(x)` is a sum and a count, divided by MySQL's rule. So the fused aggregate and window frames work for
//! these as they do for DataFusion's.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryViewArray, UInt32Array};
use arrow::compute::{SortOptions, cast, take};
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, Field};
use arrow::row::{RowConverter, SortField};
use datafusion::functions_aggregate::{array_agg, bit_and_or_xor, count, min_max, stddev, sum, variance};
use datafusion::logical_expr::{AggregateUDF, Expr, lit, when};

use super::arithmetic::{self, DIVISION_DIGITS};
use super::convert::{self, rescale, rounded, to_double};
use super::decimal::{Digits, Rounding};
use super::kernel::Kernel;
use super::text::{self, Text};
use super::{Result, Type, Typed, compare, refuse, unchecked};
use crate::Error;

/// The digits that DataFusion adds for a sum. Its sums wrap, but not within 10^10 rows.
const SUM_DIGITS: u8 = 10;
/// The sum of numbers with up to this many digits is given as a `Decimal128`, which more clients can read.
const NARROW_SUM_DIGITS: u8 = 34;

pub(super) const NAMES: [&str; 17] = [
    "any_value",
    "avg",
    "bit_and",
    "bit_or",
    "bit_xor",
    "count",
    "group_concat",
    "max",
    "min",
    "std",
    "stddev",
    "stddev_pop",
    "stddev_samp",
    "sum",
    "var_pop",
    "var_samp",
    "variance",
];

/// Has one of DataFusion's aggregates computed, of distinct values or not. Returns its column, of the given type.
pub(super) type Emit<'a> = &'a mut dyn FnMut(Arc<AggregateUDF>, Typed, bool, DataType) -> Result<Expr>;

/// One call of an aggregate.
pub(super) struct Aggregate {
    pub(super) args: Vec<Typed>,
    pub(super) distinct: bool,
    /// The keys of `GROUP_CONCAT`'s `ORDER BY`, each with whether it ascends.
    pub(super) order: Vec<(Typed, bool)>,
    pub(super) separator: String,
    pub(super) max_bytes: usize,
}

impl Aggregate {
    pub(super) fn build(mut self, name: &str, emit: Emit<'_>) -> Result<Typed> {
        let distinct = self.distinct;
        match (name, self.args.len()) {
            ("group_concat", 1..) => return self.concatenate(emit),
            ("count", 1..) if distinct => return count(distinct_key(self.args)?, true, emit),
            (_, 1) => {}
            _ => return Err(Error::invalid(format!("{} takes one argument", name.to_uppercase()))),
        }
        let value = self.args.remove(0);
        let spread = match name {
            "count" => return count(value, false, emit),
            "sum" => return sum(value, distinct, emit).map(rounded),
            "avg" => return average(value, distinct, emit),
            "min" | "max" => return extreme(value, name == "max", emit),
            "any_value" => return any(value, emit),
            _ if distinct => return refuse(format!("{}(DISTINCT)", name.to_uppercase())),
            "bit_and" => return bits(value, bit_and_or_xor::bit_and_udaf(), u64::MAX, emit),
            "bit_or" => return bits(value, bit_and_or_xor::bit_or_udaf(), 0, emit),
            "bit_xor" => return bits(value, bit_and_or_xor::bit_xor_udaf(), 0, emit),
            "stddev_samp" => stddev::stddev_udaf(),
            "var_samp" => variance::var_samp_udaf(),
            "var_pop" | "variance" => variance::var_pop_udaf(),
            _ => stddev::stddev_pop_udaf(),
        };
        let result = Typed::new(emit(spread, to_double(value)?, false, DataType::Float64)?, Type::Double);
        Ok(arithmetic::finite(result, "a variance"))
    }

    /// Each row becomes a record of its order, its identity and its text. A group's records are put together last.
    fn concatenate(self, emit: Emit<'_>) -> Result<Typed> {
        let Self { args, distinct, order, separator, max_bytes } = self;
        let text = Text::common(&args)?;
        let parts =
            args.iter().map(|arg| convert::to_text_as(arg.clone(), &text)).collect::<Result<Vec<_>>>()?;
        let identity = if distinct { tuple(ascending(keys(args)?), false) } else { Typed::bytes(Vec::new()) };
        let order = if order.is_empty() { identity.clone() } else { tuple(order, false) };
        let record = Kernel::new("record", [vec![order, identity], parts].concat(), bytes()).strict(|row| {
            let sizes = [0, 1].map(|arg| (row.bytes(arg).len() as u32).to_le_bytes());
            Ok(sizes
                .into_iter()
                .flatten()
                .chain((0..row.len()).flat_map(|arg| row.bytes(arg).iter().copied()))
                .collect::<Vec<_>>()
                .into())
        });
        let list = DataType::List(Arc::new(Field::new_list_field(DataType::BinaryView, true)));
        let records = Typed {
            expr: emit(array_agg::array_agg_udaf(), record, false, list.clone())?,
            ty: Type::Vector,
            data_type: list,
        };
        let (ty, is_text) = (Type::Text(text.clone()), !text.is_binary());
        let kernel =
            Kernel::new(format!("group_concat_{distinct}_{max_bytes}_{separator:?}"), [records], ty.clone());
        Ok(kernel.batch(move |arrays, _| {
            let join = |records: ArrayRef| {
                let mut joined =
                    texts_in_order(records.as_binary_view(), distinct)?.join(separator.as_bytes());
                joined.truncate(max_bytes);
                joined.truncate(
                    str::from_utf8(&joined)
                        .err()
                        .filter(|_| is_text)
                        .map_or(max_bytes, |it| it.valid_up_to()),
                );
                Some(joined)
            };
            let groups: BinaryViewArray =
                arrays[0].as_list::<i32>().iter().map(|records| join(records?)).collect();
            Ok(cast(&groups, &ty.data_type())?)
        }))
    }
}

fn texts_in_order(records: &BinaryViewArray, distinct: bool) -> Option<Vec<&[u8]>> {
    fn split(record: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
        let (order_len, rest) = record.split_first_chunk()?;
        let (identity_len, rest) = rest.split_first_chunk()?;
        let (order, rest) = rest.split_at(u32::from_le_bytes(*order_len) as usize);
        let (identity, text) = rest.split_at(u32::from_le_bytes(*identity_len) as usize);
        Some((order, identity, text))
    }
    let mut records: Vec<_> = records.iter().flatten().filter_map(split).collect();
    records.sort_by_key(|(order, ..)| *order);
    let mut seen = std::collections::HashSet::new();
    records.retain(|(_, identity, _)| !distinct || seen.insert(*identity));
    (!records.is_empty()).then(|| records.into_iter().map(|(.., text)| text).collect())
}

fn bytes() -> Type {
    Type::Text(Text::LITERAL.binary())
}

fn keys(values: Vec<Typed>) -> Result<Vec<Typed>> {
    values.into_iter().map(|value| compare::group_key(without_negative_zero(value))).collect()
}

fn ascending(keys: Vec<Typed>) -> Vec<(Typed, bool)> {
    keys.into_iter().map(|key| (key, true)).collect()
}

/// DataFusion's sets of distinct floats tell the zeros apart.
fn without_negative_zero(value: Typed) -> Typed {
    match value.ty {
        Type::Float | Type::Double => {
            Kernel::new("plus_zero", [value], Type::Double).strict(|row| Ok((row.real(0) + 0.0).into()))
        }
        _ => value,
    }
}

/// Bytes that sort as the keys do, with NULL least. If `is_strict`, they are NULL if any key is.
fn tuple(keys: Vec<(Typed, bool)>, is_strict: bool) -> Typed {
    let (keys, ascending): (Vec<_>, Vec<_>) = keys.into_iter().unzip();
    Kernel::new(format!("tuple_{is_strict}_{ascending:?}"), keys, bytes()).batch(move |arrays, rows| {
        let whole = |array: &ArrayRef| match array.len() == rows {
            true => Ok(array.clone()),
            false => take(array, &UInt32Array::from_value(0, rows), None),
        };
        let arrays = arrays.iter().map(whole).collect::<Result<Vec<_>, _>>()?;
        let field = |(array, ascends): (&ArrayRef, &bool)| {
            SortField::new_with_options(array.data_type().clone(), SortOptions::new(!ascends, *ascends))
        };
        let encoded = RowConverter::new(arrays.iter().zip(&ascending).map(field).collect())?
            .convert_columns(&arrays)?;
        let nulls: Vec<_> = arrays.iter().filter_map(Array::logical_nulls).filter(|_| is_strict).collect();
        let row = |at| nulls.iter().all(|nulls| nulls.is_valid(at)).then(|| encoded.row(at).data());
        Ok(Arc::new((0..rows).map(row).collect::<BinaryViewArray>()))
    })
}

fn distinct_key(values: Vec<Typed>) -> Result<Typed> {
    let mut keys = keys(values)?;
    Ok(if keys.len() == 1 { keys.remove(0) } else { tuple(ascending(keys), true) })
}

/// DataFusion's aggregates do not take the type of NULL.
fn typed(value: Typed) -> Typed {
    if matches!(value.ty, Type::Null) { value.widened(Type::INT) } else { value }
}

pub(super) fn count(value: Typed, distinct: bool, emit: Emit<'_>) -> Result<Typed> {
    let ty = Type::Int { unsigned: false, digits: 15 };
    Ok(Typed::new(emit(count::count_udaf(), typed(value), distinct, DataType::Int64)?, ty))
}

fn sum(value: Typed, distinct: bool, emit: Emit<'_>) -> Result<Typed> {
    let Some(digits) = value.ty.digits() else {
        let value = if distinct { without_negative_zero(to_double(value)?) } else { to_double(value)? };
        let total = Typed::new(emit(sum::sum_udaf(), value, distinct, DataType::Float64)?, Type::Double);
        return Ok(arithmetic::finite(total, "SUM"));
    };
    let (precision, scale) = (digits.precision(), digits.scale as i8);
    let most = DECIMAL256_MAX_PRECISION - SUM_DIGITS;
    let value = match Digits::new(most.saturating_sub(digits.scale), digits.scale) {
        narrower if precision > most => rescale(value, Type::Decimal(narrower), Rounding::Nearest),
        _ => value,
    };
    let held = |extra| match precision + SUM_DIGITS {
        ..=DECIMAL128_MAX_PRECISION => DataType::Decimal128(precision + extra, scale),
        _ => DataType::Decimal256(precision.min(most) + extra, scale),
    };
    let summed = unchecked::widen(value, &held(0));
    let expr = emit(sum::sum_udaf(), summed, distinct, held(SUM_DIGITS))?;
    let ty = |whole| Type::Decimal(Digits { whole: Digits::new(whole, digits.scale).whole, ..digits });
    let total = Typed { expr, ty: ty(digits.whole + SUM_DIGITS), data_type: held(SUM_DIGITS) };
    Ok(match total.data_type {
        DataType::Decimal256(..) if precision <= NARROW_SUM_DIGITS => {
            rescale(total, ty(DECIMAL128_MAX_PRECISION - digits.scale), Rounding::Nearest)
        }
        _ => total,
    })
}

fn average(value: Typed, distinct: bool, emit: Emit<'_>) -> Result<Typed> {
    let digits = value.ty.digits();
    let value = if digits.is_some() { value } else { without_negative_zero(to_double(value)?) };
    let mean = arithmetic::divide(sum(value.clone(), distinct, emit)?, count(value, distinct, emit)?)?;
    let Some(digits) = digits else { return Ok(mean) };
    let shown = Digits::carrying(0, 0, digits.shown + DIVISION_DIGITS).shown;
    Ok(rescale(mean, Type::Decimal(Digits::new(digits.whole + 1, shown)), Rounding::Nearest))
}

/// The least or greatest by Arrow's order, of any type.
fn plain_extreme(value: Typed, is_greatest: bool, emit: Emit<'_>) -> Result<Typed> {
    let function = if is_greatest { min_max::max_udaf() } else { min_max::min_udaf() };
    Ok(value.with(emit(function, value.clone(), false, value.data_type.clone())?))
}

/// One of a group's values: the same one, in whatever order they come.
pub(super) fn any(value: Typed, emit: Emit<'_>) -> Result<Typed> {
    match value.ty {
        Type::Null => Ok(value),
        Type::Vector => refuse("aggregating VECTOR values"),
        _ => plain_extreme(value, false, emit),
    }
}

/// A string is compared with its sort key in front of it.
fn extreme(value: Typed, is_greatest: bool, emit: Emit<'_>) -> Result<Typed> {
    let text = match &value.ty {
        Type::Json | Type::Vector => return refuse(format!("MIN or MAX of {}", value.ty)),
        Type::Text(text) | Type::Enum(text, _) => text.clone(),
        _ => return plain_extreme(typed(value), is_greatest, emit).map(rounded),
    };
    let value = convert::to_text(value)?;
    let key = text::sort_key(value.clone(), &text)?;
    if key.expr == value.expr {
        return plain_extreme(value, is_greatest, emit);
    }
    let ty = value.ty.clone();
    let keyed = Kernel::new("keyed", [tuple(vec![(key, true)], true), value], bytes()).strict(|row| {
        Ok([row.bytes(0), row.bytes(1), &(row.bytes(0).len() as u32).to_le_bytes()].concat().into())
    });
    Ok(Kernel::new("unkeyed", [plain_extreme(keyed, is_greatest, emit)?], ty).strict(|row| {
        Ok(row
            .bytes(0)
            .split_last_chunk()
            .map(|(both, key_len)| &both[u32::from_le_bytes(*key_len) as usize..])
            .into())
    }))
}

/// Of no rows, it is `identity`.
fn bits(value: Typed, function: Arc<AggregateUDF>, identity: u64, emit: Emit<'_>) -> Result<Typed> {
    let result = emit(function, arithmetic::to_bits(value)?, false, DataType::UInt64)?;
    Ok(Typed::new(when(result.clone().is_null(), lit(identity)).otherwise(result)?, Type::UNSIGNED))
}
