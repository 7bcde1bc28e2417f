//! Our own scalar functions, each written as a closure over one row or one batch.
//!
//! ```text
//! Kernel::new("length", [text], Type::INT).strict(|row| Ok(row.bytes(0).len().into()))
//! ```
//!
//! The binder has converted the arguments, so the closure knows what they are. What it returns is checked
//! against the result's type, and so an overflow is an error in every function.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::*;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{
    ColumnarValue, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use tideline_codec::collation::{Collation, Like};

use super::repeats::Repeats;
use super::{Result, Type, Typed};
use crate::{Error, ErrorKind};

/// The most bytes that a function may make of one batch of rows.
const MAX_BATCH_BYTES: usize = 1 << 30;

/// What a function does, for the planner rules that can do it faster.
#[derive(Clone, Debug)]
pub(crate) enum Meaning {
    /// `+`, `-` or `*` of exact numbers, which fails unless the result's type holds it.
    Checked(Operator),
    /// The same number in a larger type.
    Widened,
    /// The sort key of a string.
    SortKey(Collation),
    /// Whether a string matches a constant pattern.
    Like(Arc<Like>),
}

impl Meaning {
    /// That of a call, with its arguments.
    pub(crate) fn of(expr: &Arc<dyn PhysicalExpr>) -> Option<(&Self, &[Arc<dyn PhysicalExpr>])> {
        let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
        Some((call.fun().inner().downcast_ref::<Function>()?.meaning.as_ref()?, call.args()))
    }
}

/// A call that has yet to be given its body. The name must tell apart bodies that differ for the same arguments.
pub(super) struct Kernel {
    name: String,
    args: Vec<Typed>,
    result: Type,
    data_type: DataType,
    meaning: Option<Meaning>,
}

impl Kernel {
    pub(super) fn new(name: impl Into<String>, args: impl Into<Vec<Typed>>, result: Type) -> Self {
        Self { name: name.into(), args: args.into(), data_type: result.data_type(), result, meaning: None }
    }

    pub(super) fn meaning(self, meaning: Meaning) -> Self {
        Self { meaning: Some(meaning), ..self }
    }

    /// For a [`Self::batch`] whose results are not of their type's usual Arrow type.
    pub(super) fn holding(self, data_type: &DataType) -> Self {
        Self { data_type: data_type.clone(), ..self }
    }

    /// NULL if any argument is, and otherwise what `body` says.
    pub(super) fn strict<F>(self, body: F) -> Typed
    where
        F: for<'a> Fn(Row<'a>) -> Result<Out<'a>> + Send + Sync + 'static,
    {
        self.by_row(true, Box::new(body))
    }

    /// `body` sees the rows with NULLs too.
    pub(super) fn lenient<F>(self, body: F) -> Typed
    where
        F: for<'a> Fn(Row<'a>) -> Result<Out<'a>> + Send + Sync + 'static,
    {
        self.by_row(false, Box::new(body))
    }

    fn by_row(self, strict: bool, body: Box<RowBody>) -> Typed {
        let (name, result) = (self.name.clone(), self.result.clone());
        self.batch(move |arrays, rows| {
            let inputs = arrays.iter().map(|array| Input::new(array, rows)).collect::<Result<Vec<_>>>()?;
            let can_skip = strict && inputs.iter().any(|input| input.nulls.is_some());
            let value = |at| match (Row { inputs: &inputs, at }) {
                row if can_skip && (0..row.len()).any(|arg| row.is_null(arg)) => Ok(Out::Null),
                row => body(row),
            };
            if let [varying] = Vec::from_iter(arrays.iter().filter(|array| array.len() > 1))[..]
                && let Some(Repeats { firsts, numbers }) = Repeats::of(varying)?
            {
                let distinct = collect(&mut firsts.iter().map(|at| value(*at as usize)), &result, &name)?;
                let all = take(&distinct, &numbers, None)?;
                return check_size(string_bytes(&all), &name).map(|()| all);
            }
            collect(&mut (0..rows).map(value), &result, &name)
        })
    }

    /// `body` gets the number of rows, and an array for each argument. That of a constant has one row.
    pub(super) fn batch(
        self,
        body: impl Fn(&[ArrayRef], usize) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Typed {
        let function = Function {
            name: self.name,
            types: self.args.iter().map(|arg| &arg.ty).chain([&self.result]).map(Type::to_string).collect(),
            signature: Signature::any(self.args.len(), Volatility::Immutable),
            data_type: self.data_type.clone(),
            meaning: self.meaning,
            body: Box::new(body),
        };
        let args = self.args.into_iter().map(|arg| arg.expr).collect();
        Typed {
            data_type: self.data_type,
            ..Typed::new(ScalarUDF::new_from_impl(function).call(args), self.result)
        }
    }
}

type RowBody = dyn for<'a> Fn(Row<'a>) -> Result<Out<'a>> + Send + Sync;
type BatchBody = dyn Fn(&[ArrayRef], usize) -> Result<ArrayRef> + Send + Sync;

struct Function {
    name: String,
    types: String,
    signature: Signature,
    data_type: DataType,
    meaning: Option<Meaning>,
    body: Box<BatchBody>,
}

impl Function {
    fn identity(&self) -> (&str, &str, &DataType) {
        (&self.name, &self.types, &self.data_type)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.identity().fmt(f)
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.data_type.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let is_constant = call.args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_)));
        let array = |arg: ColumnarValue| match arg {
            ColumnarValue::Array(array) => Ok(array),
            ColumnarValue::Scalar(value) => value.to_array(),
        };
        let arrays = call.args.into_iter().map(array).collect::<Result<Vec<_>, _>>()?;
        let result = (self.body)(&arrays, if is_constant { 1 } else { call.number_rows })?;
        Ok(if is_constant { ScalarValue::try_from_array(&result, 0)?.into() } else { result.into() })
    }
}

struct Input {
    values: Values,
    nulls: Option<NullBuffer>,
    /// Turns a row's position into its own, or into 0 for a constant.
    mask: usize,
}

enum Values {
    /// Integers, days and microseconds.
    Signed(ScalarBuffer<i64>),
    Unsigned(ScalarBuffer<u64>),
    Real(ScalarBuffer<f64>),
    Narrow(ScalarBuffer<i128>),
    Wide(ScalarBuffer<i256>),
    Text(StringViewArray),
    Bytes(BinaryViewArray),
}

impl Input {
    fn new(array: &ArrayRef, rows: usize) -> Result<Self> {
        fn values<T: ArrowPrimitiveType>(array: &dyn Array) -> ScalarBuffer<T::Native> {
            array.as_primitive::<T>().values().clone()
        }
        let values = match array.data_type() {
            DataType::UInt64 => Values::Unsigned(values::<UInt64Type>(array)),
            DataType::Float32 | DataType::Float64 => {
                Values::Real(values::<Float64Type>(&cast(array, &DataType::Float64)?))
            }
            DataType::Decimal128(..) => Values::Narrow(values::<Decimal128Type>(array)),
            DataType::Decimal256(..) => Values::Wide(values::<Decimal256Type>(array)),
            DataType::Utf8View => Values::Text(array.as_string_view().clone()),
            DataType::BinaryView => Values::Bytes(array.as_binary_view().clone()),
            _ => Values::Signed(values::<Int64Type>(&cast(array, &DataType::Int64)?)),
        };
        Ok(Self { values, nulls: array.logical_nulls(), mask: if array.len() == rows { !0 } else { 0 } })
    }
}

/// The arguments in one row, by position. Asking one for a kind of value that it is not is a bug.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    inputs: &'a [Input],
    at: usize,
}

impl<'a> Row<'a> {
    fn get(self, arg: usize) -> (&'a Values, usize) {
        (&self.inputs[arg].values, self.at & self.inputs[arg].mask)
    }

    pub(super) fn len(self) -> usize {
        self.inputs.len()
    }

    pub(super) fn is_null(self, arg: usize) -> bool {
        self.inputs[arg].nulls.as_ref().is_some_and(|nulls| nulls.is_null(self.get(arg).1))
    }

    /// An integer, the days of a date, or the microseconds of a time.
    pub(super) fn int(self, arg: usize) -> i128 {
        match self.get(arg) {
            (Values::Signed(values), at) => values[at].into(),
            (Values::Unsigned(values), at) => values[at].into(),
            _ => unreachable!("argument {arg} is no integer"),
        }
    }

    /// An integer, or a decimal without its point.
    pub(super) fn digits(self, arg: usize) -> i256 {
        match self.get(arg) {
            (Values::Wide(values), at) => values[at],
            (Values::Narrow(values), at) => i256::from_i128(values[at]),
            _ => i256::from_i128(self.int(arg)),
        }
    }

    pub(super) fn real(self, arg: usize) -> f64 {
        let (Values::Real(values), at) = self.get(arg) else { unreachable!("argument {arg} is no float") };
        values[at]
    }

    pub(super) fn bytes(self, arg: usize) -> &'a [u8] {
        match self.get(arg) {
            (Values::Text(values), at) => values.value(at).as_bytes(),
            (Values::Bytes(values), at) => values.value(at),
            _ => unreachable!("argument {arg} is no string"),
        }
    }

    /// Text, or bytes as far as they are UTF-8.
    pub(super) fn text(self, arg: usize) -> &'a str {
        match self.get(arg) {
            (Values::Text(values), at) => values.value(at),
            _ => self.bytes(arg).utf8_chunks().next().map_or("", |chunk| chunk.valid()),
        }
    }
}

/// A function's value for one row, in the unit and scale of its type.
pub(super) enum Out<'a> {
    Null,
    Int(i128),
    Digits(i256),
    Real(f64),
    Bytes(Cow<'a, [u8]>),
}

macro_rules! outs {
    ($($from:ty: $value:ident => $out:expr),+) => {
        $(impl<'a> From<$from> for Out<'a> {
            fn from($value: $from) -> Self {
                $out
            }
        })+
    };
}

outs! {
    bool: it => Out::Int(it.into()), i32: it => Out::Int(it.into()), u32: it => Out::Int(it.into()),
    i64: it => Out::Int(it.into()), u64: it => Out::Int(it.into()), usize: it => Out::Int(it as i128),
    i128: it => Out::Int(it), i256: it => Out::Digits(it), f64: it => Out::Real(it),
    String: it => it.into_bytes().into(), Vec<u8>: it => Out::Bytes(it.into()),
    &'a str: it => it.as_bytes().into(), &'a [u8]: it => Out::Bytes(it.into())
}

impl<'a, T: Into<Out<'a>>> From<Option<T>> for Out<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, T::into)
    }
}

/// The error for a value that its type cannot hold.
pub(super) fn out_of_range(ty: impl fmt::Display, operation: &str) -> Error {
    Error::invalid(format!("{ty} value is out of range in {operation}"))
}

type Outs<'a, 'b> = &'b mut dyn Iterator<Item = Result<Out<'a>>>;

fn collect(values: Outs<'_, '_>, ty: &Type, name: &str) -> Result<ArrayRef> {
    fn numbers<T: ArrowPrimitiveType>(
        values: Outs<'_, '_>,
        (ty, name): (&Type, &str),
        fit: impl Fn(Out<'_>) -> Option<T::Native>,
    ) -> Result<ArrayRef> {
        let mut array = PrimitiveBuilder::<T>::with_capacity(values.size_hint().0);
        for value in values {
            match value? {
                Out::Null => array.append_null(),
                value => array.append_value(fit(value).ok_or_else(|| out_of_range(ty, name))?),
            }
        }
        Ok(Arc::new(array.finish().with_data_type(ty.data_type())))
    }
    fn whole<N: TryFrom<i128>>(value: Out<'_>) -> Option<N> {
        match value {
            Out::Int(value) => value.try_into().ok(),
            Out::Digits(value) => value.to_i128()?.try_into().ok(),
            _ => None,
        }
    }
    let real = |value: Out<'_>| if let Out::Real(value) = value { Some(value) } else { None };
    let about = (ty, name);
    match ty.data_type() {
        DataType::Boolean => {
            let truth = |value: Result<Out<'_>>| Ok(whole::<i64>(value?).map(|value| value != 0));
            Ok(Arc::new(values.map(truth).collect::<Result<BooleanArray>>()?))
        }
        DataType::Int64 => numbers::<Int64Type>(values, about, whole),
        DataType::UInt64 => numbers::<UInt64Type>(values, about, whole),
        DataType::Date32 => numbers::<Date32Type>(values, about, whole),
        DataType::Timestamp(..) => numbers::<TimestampMicrosecondType>(values, about, whole),
        DataType::Duration(_) => numbers::<DurationMicrosecondType>(values, about, whole),
        DataType::Float32 => numbers::<Float32Type>(values, about, |value| {
            Some(real(value)? as f32).filter(|it| it.is_finite())
        }),
        DataType::Float64 => {
            numbers::<Float64Type>(values, about, |value| real(value).filter(|it| it.is_finite()))
        }
        DataType::Decimal128(precision, _) => numbers::<Decimal128Type>(values, about, |value| {
            whole(value).filter(|digits| Decimal128Type::is_valid_decimal_precision(*digits, precision))
        }),
        DataType::Decimal256(precision, _) => numbers::<Decimal256Type>(values, about, |value| {
            let digits =
                if let Out::Digits(digits) = value { digits } else { i256::from_i128(whole(value)?) };
            Decimal256Type::is_valid_decimal_precision(digits, precision).then_some(digits)
        }),
        DataType::Utf8View => match strings(values, name)?.to_string_view() {
            Ok(text) => Ok(Arc::new(text)),
            Err(_) => Err(Error::invalid(format!("{name} made text that is not valid UTF-8"))),
        },
        DataType::BinaryView => Ok(Arc::new(strings(values, name)?)),
        other => Ok(new_null_array(&other, values.count())),
    }
}

fn check_size(bytes: usize, name: &str) -> Result<()> {
    match bytes <= MAX_BATCH_BYTES {
        true => Ok(()),
        false => {
            Err(Error::new(ErrorKind::Exhausted, format!("{name} made over 1 GiB of one batch of rows")))
        }
    }
}

/// What an array's long strings would take if none shared its bytes with another, as in a message to the client.
fn string_bytes(array: &ArrayRef) -> usize {
    let text = array.as_string_view_opt().map(StringViewArray::total_buffer_bytes_used);
    text.or_else(|| array.as_binary_view_opt().map(BinaryViewArray::total_buffer_bytes_used)).unwrap_or(0)
}

fn strings(values: Outs<'_, '_>, name: &str) -> Result<BinaryViewArray> {
    let (mut array, mut total) = (BinaryViewBuilder::with_capacity(values.size_hint().0), 0);
    for value in values {
        let bytes = if let Out::Bytes(bytes) = value? { Some(bytes) } else { None };
        total += bytes.as_ref().map_or(0, |bytes| bytes.len());
        check_size(total, name)?;
        array.append_option(bytes);
    }
    Ok(array.finish())
}
