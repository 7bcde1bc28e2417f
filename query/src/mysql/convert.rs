//! From one type to another, as MySQL does it unasked and in `CAST`.

use arrow::datatypes::i256;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::lit;
use tideline_codec::collation::Collation;
use tideline_codec::json::Json;

use super::calendar::{self, DAY, Parsed};
use super::decimal::{self, Digits, Rounding};
use super::kernel::{Kernel, out_of_range};
use super::text::{Charset, Coercibility, Text};
use super::types::MAX_FSP;
use super::{Result, Type, Typed, json, refuse};

fn cannot<T>(value: &Typed, target: &str) -> Result<T> {
    refuse(format!("converting {} to {target}", value.ty))
}

/// A literal such as `0x41` as a number. Any other value is left as it is.
pub(super) fn unhex(value: Typed) -> Result<Typed> {
    match value.constant() {
        _ if !value.ty.text().is_some_and(|text| text.is_hex) => Ok(value),
        Some(ScalarValue::BinaryView(Some(bytes))) if bytes.len() <= size_of::<u64>() => Ok(Typed::new(
            lit(bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))),
            Type::UNSIGNED,
        )),
        _ => refuse("a number that is made of a hexadecimal string"),
    }
}

/// An integer, a decimal or a double: what `value` is in arithmetic. The date 2024-02-29 is 20240229.
pub(super) fn to_number(value: Typed) -> Result<Typed> {
    let value = unhex(value)?;
    let whole = match value.ty {
        Type::Int { .. } | Type::Decimal(_) | Type::Double => return Ok(value),
        Type::Bool => return Ok(value.widened(Type::Int { unsigned: false, digits: 1 })),
        Type::Year => return Ok(value.widened(Type::Int { unsigned: true, digits: 4 })),
        Type::Bit => return Ok(value.widened(Type::UNSIGNED)),
        Type::Date => 8,
        Type::DateTime(_) => 14,
        Type::Time(_) => 7,
        _ => return to_double(value),
    };
    let ty = match value.ty.fsp() {
        0 => Type::Int { unsigned: false, digits: whole },
        fsp => Type::Decimal(Digits::new(whole, fsp)),
    };
    Ok(Kernel::new("number", [to_text(value)?], ty).strict(|row| {
        let digits = row.bytes(0).iter().filter(|byte| byte.is_ascii_digit());
        let number = digits.fold(0, |number, digit| number * 10 + i128::from(digit - b'0'));
        Ok((if row.bytes(0).starts_with(b"-") { -number } else { number }).into())
    }))
}

fn text_to_double(text: &str) -> f64 {
    decimal::numeric_prefix(text).parse().map_or(0.0, |number: f64| number.clamp(f64::MIN, f64::MAX))
}

/// Text is the number that it starts with, or 0.
pub(super) fn to_double(value: Typed) -> Result<Typed> {
    let value = unhex(value)?;
    let kernel = |value| Kernel::new("double", [value], Type::Double);
    Ok(match value.ty.clone() {
        Type::Null | Type::Float | Type::Double => value.widened(Type::Double),
        Type::Text(_) => kernel(value).strict(|row| Ok(text_to_double(row.text(0)).into())),
        Type::Enum(..) => to_double(enum_number(value))?,
        Type::Json => kernel(value).strict(|row| {
            Ok(match json::parse(row.text(0))? {
                Json::Bool(truth) => f64::from(truth),
                Json::Integer(number) => number as f64,
                Json::Float(number) => number,
                Json::String(text) => text_to_double(&text),
                Json::Null | Json::Array(_) | Json::Object(_) => 0.0,
            }
            .into())
        }),
        Type::Vector => return cannot(&value, "a number"),
        ty => match ty.digits() {
            Some(digits) => {
                kernel(value).strict(move |row| Ok(decimal::to_real(row.digits(0), digits.scale).into()))
            }
            None => to_double(to_number(value)?)?,
        },
    })
}

/// The position of an ENUM's element or the bits of a SET. Any other value is left as it is.
pub(super) fn enum_number(value: Typed) -> Typed {
    let Type::Enum(_, declared) = value.ty.clone() else { return value };
    Kernel::new("element", [value], Type::UNSIGNED)
        .strict(move |row| Ok(declared.number_of(row.text(0)).into()))
}

/// Whether it is not zero.
pub(super) fn to_bool(value: Typed) -> Result<Typed> {
    match value.ty {
        Type::Null | Type::Bool => Ok(value.widened(Type::Bool)),
        Type::Json => cannot(&value, "a condition"),
        _ => {
            let number = to_number(value)?;
            let zero = lit(ScalarValue::new_zero(&number.data_type)?);
            Ok(Typed::bool(number.expr.not_eq(zero)))
        }
    }
}

/// An exact number at another size, or an error if it does not fit.
pub(super) fn rescale(value: Typed, to: Type, rounding: Rounding) -> Typed {
    let scale = |ty: &Type| ty.digits().map_or(0, |digits| i32::from(digits.scale));
    let places = scale(&to) - scale(&value.ty);
    Kernel::new(format!("{rounding:?}").to_lowercase(), [value], to).strict(move |row| {
        let shifted = decimal::shift(row.digits(0), places, rounding);
        Ok(shifted.ok_or_else(|| out_of_range("DECIMAL", "a conversion"))?.into())
    })
}

/// A decimal without the digits that it only carried. Any other value is left as it is.
pub(super) fn rounded(value: Typed) -> Typed {
    match value.ty {
        Type::Decimal(Digits { whole, scale, shown, .. }) if shown < scale => {
            rescale(value, Type::Decimal(Digits::new(whole + 1, shown)), Rounding::Nearest)
        }
        _ => value,
    }
}

/// An integer, for a function that takes one. A value past 64 bits is the nearest that fits.
pub(super) fn to_int(value: Typed) -> Result<Typed> {
    let value = unhex(value)?;
    match value.ty {
        Type::Null => Ok(value.widened(Type::INT)),
        _ if value.ty.is_integer() => to_number(value),
        // TiDB rounds '1.5' here, though not in a CAST.
        Type::Text(_) => Ok(Kernel::new("integer", [value], Type::BIGINT).strict(|row| {
            match decimal::numeric_prefix(row.text(0)) {
                "" => Ok(0.into()),
                number => number
                    .parse::<i64>()
                    .map(Into::into)
                    .or_else(|_| refuse(format!("{number:?} as an integer"))),
            }
        })),
        _ => cast_integer(value, false),
    }
}

/// `CAST(value AS SIGNED)` or `AS UNSIGNED`. Between the two, integers keep their bits.
pub(super) fn cast_integer(value: Typed, unsigned: bool) -> Result<Typed> {
    let (ty, name) = if unsigned { (Type::UNSIGNED, "unsigned") } else { (Type::BIGINT, "signed") };
    let wrap =
        move |number: i128| if unsigned { i128::from(number as u64) } else { i128::from(number as i64) };
    let clamp = move |number: i128| match unsigned {
        true if number < 0 => refuse("casting a negative DECIMAL or DOUBLE to UNSIGNED"),
        true => Ok(number.min(u64::MAX.into())),
        false => Ok(number.clamp(i64::MIN.into(), i64::MAX.into())),
    };
    let value = match value.ty {
        Type::Text(_) => unhex(value)?,
        Type::Json => json::exact_number(value),
        Type::DateTime(_) => to_number(cast_datetime(value, 0)?)?,
        Type::Time(_) => to_number(cast_time(value, 0)?)?,
        _ => to_number(enum_number(value))?,
    };
    let (from, kernel) = (value.ty.clone(), |value| Kernel::new(name, [value], ty));
    Ok(match from {
        Type::Int { unsigned: same, digits } if same == unsigned => {
            value.widened(Type::Int { unsigned, digits })
        }
        Type::Int { .. } => kernel(value).strict(move |row| Ok(wrap(row.int(0)).into())),
        Type::Decimal(digits) => kernel(value).strict(move |row| {
            let number = decimal::shift(row.digits(0), -i32::from(digits.scale), Rounding::Nearest);
            let limits = (i256::from_i128(i128::MIN), i256::from_i128(i128::MAX));
            Ok(clamp(number.unwrap_or_default().clamp(limits.0, limits.1).as_i128())?.into())
        }),
        Type::Text(_) => kernel(value).strict(move |row| {
            let whole =
                decimal::numeric_prefix(row.text(0)).split(['.', 'e', 'E']).next().unwrap_or_default();
            let number = whole.parse::<i128>().unwrap_or_else(|_| text_to_double(whole) as i128);
            Ok(wrap(number.clamp(i64::MIN.into(), u64::MAX.into())).into())
        }),
        _ => kernel(value).strict(move |row| Ok(clamp(row.real(0).round_ties_even() as i128)?.into())),
    })
}

/// `CAST(value AS DECIMAL(m, d))`. A value that is too large becomes the largest that fits.
pub(super) fn cast_decimal(value: Typed, to: Digits) -> Result<Typed> {
    let value = match value.ty {
        Type::Text(_) => unhex(value)?,
        Type::Json => json::exact_number(value),
        _ => to_number(enum_number(value))?,
    };
    if value.ty.digits().is_some_and(|from| from.whole <= to.whole && from.scale <= to.scale) {
        return Ok(value.widened(Type::Decimal(to)));
    }
    let (from, most) =
        (value.ty.clone(), decimal::power(to.precision().into()).unwrap_or_default() - i256::ONE);
    Ok(Kernel::new("decimal", [value], Type::Decimal(to)).strict(move |row| {
        let read = |number: &str| (decimal::parse(number, to.scale), number.starts_with('-'));
        let (number, is_negative) = match (&from, from.digits()) {
            (_, Some(Digits { scale, .. })) => {
                let places = i32::from(to.scale) - i32::from(scale);
                (decimal::shift(row.digits(0), places, Rounding::Nearest), row.digits(0).is_negative())
            }
            (Type::Double, _) => read(&format!("{:e}", row.real(0))),
            _ => read(decimal::numeric_prefix(row.text(0))),
        };
        Ok(number.unwrap_or(if is_negative { -most } else { most }).clamp(-most, most).into())
    }))
}

/// The value as it prints. A string is left as it is.
pub(super) fn to_text(value: Typed) -> Result<Typed> {
    let ty = Type::Text(Text::common([&value])?);
    let kernel = |value| Kernel::new("text", [value], ty.clone());
    Ok(match value.ty {
        Type::Text(_) => value,
        Type::Null | Type::Enum(..) | Type::Json => value.widened(ty),
        Type::Bool | Type::Int { .. } => kernel(value).strict(|row| Ok(row.int(0).to_string().into())),
        Type::Year => kernel(value).strict(|row| Ok(format!("{:04}", row.int(0)).into())),
        Type::Decimal(Digits { shown, .. }) => {
            kernel(rounded(value)).strict(move |row| Ok(decimal::to_text(row.digits(0), shown).into()))
        }
        Type::Float | Type::Double => {
            let is_short = matches!(value.ty, Type::Float);
            kernel(value).strict(move |row| match row.real(0) {
                // Releases of TiDB differ on when to write an exponent.
                number if number != 0.0 && !(1e-15..1e15).contains(&number.abs()) => {
                    refuse(format!("converting the DOUBLE {number:e} to text"))
                }
                number if is_short => Ok((number as f32).to_string().into()),
                number => Ok(number.to_string().into()),
            })
        }
        Type::Date => {
            kernel(value).strict(|row| Ok(calendar::date_text(row.int(0) * i128::from(DAY)).into()))
        }
        Type::DateTime(fsp) => {
            kernel(value).strict(move |row| Ok(calendar::datetime_text(row.int(0), fsp).into()))
        }
        Type::Time(fsp) => kernel(value).strict(move |row| Ok(calendar::time_text(row.int(0), fsp).into())),
        Type::Bit | Type::Vector => return cannot(&value, "text"),
    })
}

/// The value as a string with the collation of `text`.
pub(super) fn to_text_as(value: Typed, text: &Text) -> Result<Typed> {
    let (value, ty) = (to_text(value)?, Type::Text(text.clone()));
    let own = Text::common([&value])?;
    Ok(match (own.is_binary(), text.is_binary()) {
        (false, true) if own.charset == Charset::Gbk => {
            own.collation()?;
            // Under `gbk_bin` a sort key is the text in GBK. The last byte keeps trailing spaces in it.
            Kernel::new("gbk", [value], ty).strict(|row| {
                let mut bytes = Collation::GbkBin.sort_key(&[row.bytes(0), b"."].concat()).into_owned();
                bytes.pop();
                Ok(bytes.into())
            })
        }
        (true, false) if text.charset == Charset::Gbk => return cannot(&value, "GBK"),
        (true, false) => Kernel::new("utf8", [value], ty).strict(|row| Ok(row.bytes(0).into())),
        _ => value.widened(ty),
    })
}

/// The bytes of the value's text, in its own character set.
pub(super) fn to_bytes(value: Typed) -> Result<Typed> {
    to_text_as(value, &Text::named("binary", Coercibility::Column))
}

type Parser = fn(&str) -> Result<Option<Parsed>>;

/// Reads text. A constant has the digits of a second that it was written with, and anything else has six.
fn parsed(value: Typed, name: &str, parse: Parser, ty: fn(u8) -> Type) -> Result<Typed> {
    let most = if value.ty.is_integer() { 0 } else { MAX_FSP };
    let value = to_text(value)?;
    let fsp = value.constant_text().map(parse).transpose()?.map_or(most, |it| it.map_or(most, |it| it.fsp));
    Ok(Kernel::new(name, [value], ty(fsp))
        .strict(move |row| Ok(parse(row.text(0))?.map(|it| it.micros).into())))
}

pub(super) fn to_datetime(value: Typed) -> Result<Typed> {
    match value.ty {
        Type::DateTime(_) => Ok(value),
        Type::Null => Ok(value.widened(Type::DateTime(0))),
        Type::Date => Ok(Kernel::new("datetime", [value], Type::DateTime(0))
            .strict(|row| Ok((row.int(0) * i128::from(DAY)).into()))),
        Type::Text(_) | Type::Int { .. } => {
            parsed(value, "datetime", calendar::parse_datetime, Type::DateTime)
        }
        _ => cannot(&value, "a date"),
    }
}

pub(super) fn cast_datetime(value: Typed, fsp: u8) -> Result<Typed> {
    let kernel = Kernel::new("round", [to_datetime(value)?], Type::DateTime(fsp));
    Ok(kernel.strict(move |row| Ok(calendar::checked(calendar::round(row.int(0), fsp))?.into())))
}

pub(super) fn to_date(value: Typed) -> Result<Typed> {
    if matches!(value.ty, Type::Date) {
        return Ok(value);
    }
    Ok(Kernel::new("date", [to_datetime(value)?], Type::Date)
        .strict(|row| Ok(row.int(0).div_euclid(DAY.into()).into())))
}

pub(super) fn to_time(value: Typed) -> Result<Typed> {
    match value.ty {
        Type::Time(_) => Ok(value),
        Type::Null | Type::Date | Type::DateTime(_) => {
            let ty = Type::Time(value.ty.fsp());
            Ok(Kernel::new("time", [to_datetime(value)?], ty)
                .strict(|row| Ok(row.int(0).rem_euclid(DAY.into()).into())))
        }
        Type::Text(_) => parsed(value, "time", calendar::parse_time, Type::Time),
        _ => cannot(&value, "a time"),
    }
}

pub(super) fn cast_time(value: Typed, fsp: u8) -> Result<Typed> {
    Ok(Kernel::new("round", [to_time(value)?], Type::Time(fsp)).strict(move |row| {
        let micros = row.int(0);
        Ok(calendar::clamp_time(micros.signum() * calendar::round(micros.abs(), fsp)).into())
    }))
}

/// The type of a result that may be any of `values`, as in a `CASE` or a `UNION`.
fn common_type(values: &[Typed]) -> Result<Type> {
    let types: Vec<_> = values.iter().map(|value| &value.ty).filter(|ty| !matches!(ty, Type::Null)).collect();
    let all = |test: fn(&Type) -> bool| types.iter().all(|ty| test(ty));
    let digits = types.iter().filter_map(|ty| ty.digits()).reduce(Digits::hull).unwrap_or(Digits::new(1, 0));
    // A zero is the same at any scale.
    let scales =
        values.iter().filter(|value| value.constant_int() != Some(0)).filter_map(|value| value.ty.digits());
    let digits =
        Digits { least_scale: scales.map(|of| of.least_scale).fold(digits.scale, u8::min), ..digits };
    let fsp = types.iter().map(|ty| ty.fsp()).max().unwrap_or(0);
    Ok(match () {
        () if types.is_empty() => Type::Null,
        () if all(|ty| matches!(ty, Type::Bool)) => Type::Bool,
        () if all(|ty| matches!(ty, Type::Year)) => Type::Year,
        () if all(|ty| matches!(ty, Type::Bit)) => Type::Bit,
        () if !all(|ty| !matches!(ty, Type::Bit | Type::Vector)) => {
            return refuse("a mix of BIT or VECTOR values");
        }
        () if all(Type::is_unsigned) => Type::Int { unsigned: true, digits: digits.whole },
        () if all(Type::is_integer)
            && digits.whole < 20
            && all(|ty| !matches!(ty, Type::Int { unsigned: true, digits: 19 })) =>
        {
            Type::Int { unsigned: false, digits: digits.whole }
        }
        () if all(|ty| ty.digits().is_some()) => Type::Decimal(digits),
        () if all(|ty| matches!(ty, Type::Float)) => Type::Float,
        () if all(Type::is_number) => Type::Double,
        () if all(|ty| matches!(ty, Type::Date)) => Type::Date,
        () if all(Type::has_date) => Type::DateTime(fsp),
        () if all(|ty| matches!(ty, Type::Time(_))) => Type::Time(fsp),
        () if all(|ty| ty.has_date() || matches!(ty, Type::Time(_))) => {
            return refuse("a mix of dates and times");
        }
        () if all(|ty| matches!(ty, Type::Json)) => Type::Json,
        () => Type::Text(Text::common(values)?),
    })
}

/// Gives values their [`common_type`], and one Arrow type.
pub(super) fn unify(values: Vec<Typed>) -> Result<Vec<Typed>> {
    let ty = common_type(&values)?;
    let convert = |value: Typed| match &ty {
        Type::Double => to_double(value),
        Type::DateTime(_) => to_datetime(value),
        Type::Text(text) => to_text_as(value, text),
        _ => Ok(value),
    };
    values.into_iter().map(|value| Ok(convert(value)?.widened(ty.clone()))).collect()
}
