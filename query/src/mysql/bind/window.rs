//! Window functions. An aggregate over a window is made of the same parts as one over a group.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions_window::{cume_dist, lead_lag, nth_value, ntile, rank, row_number};
use datafusion::logical_expr::expr::{Sort, WindowFunction};
use datafusion::logical_expr::{
    Expr, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition, lit,
};
use datafusion::sql::sqlparser::ast::{self, NamedWindowExpr, WindowType};

use super::calls::Arguments;
use super::group::Calls;
use super::{Binder, Block, quoted, same_name, select};
use crate::Error;
use crate::mysql::decimal::Rounding;
use crate::mysql::kernel::Kernel;
use crate::mysql::text::Text;
use crate::mysql::{Result, Type, Typed, aggregates, compare, convert, functions, refuse};

/// The furthest that a frame, `LAG` or `LEAD` may reach.
const MAX_OFFSET: i128 = i32::MAX as i128;

struct Window {
    partition: Vec<Expr>,
    order: Vec<Sort>,
    frame: WindowFrame,
}

impl Window {
    fn call(&self, function: impl Into<WindowFunctionDefinition>, args: Vec<Expr>) -> Expr {
        let mut call = WindowFunction::new(function, args);
        (call.params.partition_by, call.params.order_by) = (self.partition.clone(), self.order.clone());
        call.params.window_frame = self.frame.clone();
        call.into()
    }
}

impl Binder<'_> {
    pub(super) fn window_call(
        &mut self,
        name: &str,
        args: &Arguments<'_>,
        over: &WindowType,
        block: Block<'_>,
    ) -> Result<Typed> {
        let Some(calls) = block.calls.filter(|_| block.allows_windows) else {
            return Err(Error::invalid(format!("{}() OVER cannot be used here", name.to_uppercase())));
        };
        let block = Block { allows_windows: false, items: &[], ..block };
        let window = self.window(&written_out(over, calls.windows_named)?, block)?;
        if !aggregates::NAMES.contains(&name) {
            let args = self.exprs(args.values.iter().copied(), block)?;
            return self.ranking(name, args, &window, calls);
        }
        self.aggregate(args, block)?.build(name, &mut |function, value, distinct, data_type| {
            // DataFusion slides a frame by taking values out again, which floats and bits do not allow.
            let is_reversible = ["count", "min", "max"].contains(&function.name()) || data_type.is_decimal();
            super::refuse_any([
                (distinct, "DISTINCT over a window"),
                (name == "group_concat", "GROUP_CONCAT over a window"),
                (!is_reversible && !window.frame.is_ever_expanding(), "a sliding frame over doubles or bits"),
            ])?;
            Ok(calls.window(self, window.call(function, vec![value.expr]), &data_type))
        })
    }

    fn ranking(&mut self, name: &str, args: Vec<Typed>, window: &Window, calls: &Calls<'_>) -> Result<Typed> {
        let mut emit = |function, args, like: &Typed| {
            like.with(calls.window(self, window.call(function, args), &like.data_type))
        };
        let number = |count: Typed| convert::rescale(count, Type::BIGINT, Rounding::Nearest);
        let [count, share] = [Type::UNSIGNED, Type::Double].map(|ty| Typed::null().widened(ty));
        Ok(match (name, &args[..]) {
            ("row_number", []) => number(emit(row_number::row_number_udwf(), Vec::new(), &count)),
            ("rank", []) => number(emit(rank::rank_udwf(), Vec::new(), &count)),
            ("dense_rank", []) => number(emit(rank::dense_rank_udwf(), Vec::new(), &count)),
            ("percent_rank", []) => emit(rank::percent_rank_udwf(), Vec::new(), &share),
            ("cume_dist", []) => emit(cume_dist::cume_dist_udwf(), Vec::new(), &share),
            ("ntile", [parts]) => number(emit(ntile::ntile_udwf(), vec![lit(offset(parts, 1)?)], &count)),
            ("first_value", [value]) => emit(nth_value::first_value_udwf(), vec![value.expr.clone()], value),
            ("last_value", [value]) => emit(nth_value::last_value_udwf(), vec![value.expr.clone()], value),
            ("nth_value", [value, nth]) => {
                emit(nth_value::nth_value_udwf(), vec![value.expr.clone(), lit(offset(nth, 1)?)], value)
            }
            ("lag" | "lead", [value, rest @ ..]) if rest.len() <= 2 => {
                let function = if name == "lag" { lead_lag::lag_udwf() } else { lead_lag::lead_udwf() };
                let rows = lit(rest.first().map_or(Ok(1), |rows| offset(rows, 0))?);
                let found = emit(function.clone(), vec![value.expr.clone(), rows.clone()], value);
                let Some(default) = rest.get(1) else { return Ok(found) };
                let is_inside = emit(function, vec![lit(1u64), rows], &count).expr.is_not_null();
                functions::case(vec![(Typed::bool(is_inside), found)], default.clone())?
            }
            _ => {
                return refuse(format!(
                    "the window function {} with {} arguments",
                    name.to_uppercase(),
                    args.len()
                ));
            }
        })
    }

    fn window(&mut self, spec: &ast::WindowSpec, block: Block<'_>) -> Result<Window> {
        let key = |value| compare::group_key(value).map(|key| key.expr);
        let partition = self.exprs(&spec.partition_by, block)?.into_iter().map(key).collect::<Result<_>>()?;
        let keys = self.exprs(spec.order_by.iter().map(|each| &each.expr), block)?;
        let (frame, keys) = match &spec.window_frame {
            Some(frame) => framed(frame, keys)?,
            None => (WindowFrame::new((!keys.is_empty()).then_some(false)), keys),
        };
        let sort = |(key, each)| Ok(select::sort(peer_key(key)?, select::ascends(each)?));
        let mut order = keys.into_iter().zip(&spec.order_by).map(sort).collect::<Result<_>>()?;
        frame.regularize_order_bys(&mut order)?;
        Ok(Window { partition, order, frame })
    }
}

/// What a window sorts by. DataFusion finds a row's peers only in some types.
fn peer_key(value: Typed) -> Result<Expr> {
    let key = compare::order_key(value)?;
    Ok(match key.data_type {
        DataType::Duration(_) => key.held_as(&DataType::Int64),
        DataType::BinaryView => {
            Kernel::new("hex_key", [key], Type::Text(Text::LITERAL))
                .strict(|row| Ok(hex::encode(row.bytes(0)).into()))
                .expr
        }
        _ => key.expr,
    })
}

/// A window with those that it names filled in.
fn written_out(over: &WindowType, mut named: &[ast::NamedWindowDefinition]) -> Result<ast::WindowSpec> {
    let by_name = |name: &ast::Ident| ast::WindowSpec {
        window_name: Some(name.clone()),
        partition_by: Vec::new(),
        order_by: Vec::new(),
        window_frame: None,
    };
    let mut spec = match over {
        WindowType::WindowSpec(spec) => spec.clone(),
        WindowType::NamedWindow(name) => by_name(name),
    };
    while let Some(name) = spec.window_name.take() {
        let at = named.iter().position(|it| same_name(&it.0.value, &name.value));
        let at = at.ok_or_else(|| Error::invalid(format!("window {name} is not defined before its use")))?;
        let base = match &named[at].1 {
            NamedWindowExpr::WindowSpec(base) => base.clone(),
            NamedWindowExpr::NamedWindow(name) => by_name(name),
        };
        if !spec.partition_by.is_empty() || (!spec.order_by.is_empty() && !base.order_by.is_empty()) {
            return Err(Error::invalid(format!(
                "window {name} cannot be given another PARTITION BY or ORDER BY"
            )));
        }
        let (order_by, window_frame) =
            ([spec.order_by, base.order_by].concat(), spec.window_frame.or(base.window_frame));
        (spec, named) = (ast::WindowSpec { order_by, window_frame, ..base }, &named[..at]);
    }
    Ok(spec)
}

fn offset(value: &Typed, least: i128) -> Result<i64> {
    let offset = value.constant_int().filter(|offset| (least..=MAX_OFFSET).contains(offset));
    offset.map_or_else(
        || refuse(format!("a count of rows that is not a constant from {least} to {MAX_OFFSET}")),
        |it| Ok(it as i64),
    )
}

/// The frame, and the keys in the form that it measures.
fn framed(frame: &ast::WindowFrame, mut keys: Vec<Typed>) -> Result<(WindowFrame, Vec<Typed>)> {
    let units = match frame.units {
        ast::WindowFrameUnits::Rows => WindowFrameUnits::Rows,
        ast::WindowFrameUnits::Range => WindowFrameUnits::Range,
        ast::WindowFrameUnits::Groups => return refuse("a frame of GROUPS"),
    };
    let mut distance = |written: &Option<Box<ast::Expr>>| match (written.as_deref(), &mut keys[..]) {
        (None, _) => Ok(ScalarValue::UInt64(None)),
        (Some(ast::Expr::Value(rows)), _) if units == WindowFrameUnits::Rows => {
            Ok(ScalarValue::UInt64(Some(offset(&super::expr::constant(&rows.value)?, 0)? as u64)))
        }
        (Some(ast::Expr::Value(span)), [key]) if matches!(key.ty, Type::Int { digits: ..=18, .. }) => {
            *key = key.clone().widened(Type::Int { unsigned: false, digits: 18 });
            Ok(ScalarValue::Int64(Some(offset(&super::expr::constant(&span.value)?, 0)?)))
        }
        (Some(ast::Expr::Interval(span)), [key]) if matches!(key.ty, Type::Date) => {
            let (Some(ast::DateTimeField::Day), ast::Expr::Value(days)) = (&span.leading_field, &*span.value)
            else {
                return refuse(format!("a RANGE of {}", quoted(span)));
            };
            *key = Typed {
                expr: key.clone().held_as(&DataType::Int64),
                data_type: DataType::Int64,
                ty: Type::Date,
            };
            Ok(ScalarValue::Int64(Some(offset(&super::expr::constant(&days.value)?, 0)?)))
        }
        (Some(other), _) => refuse(format!("a frame bound of {} over these keys", quoted(other))),
    };
    let mut bound = |bound: &ast::WindowFrameBound| match bound {
        ast::WindowFrameBound::CurrentRow => Ok(WindowFrameBound::CurrentRow),
        ast::WindowFrameBound::Preceding(written) => distance(written).map(WindowFrameBound::Preceding),
        ast::WindowFrameBound::Following(written) => distance(written).map(WindowFrameBound::Following),
    };
    let (start, end) = (
        bound(&frame.start_bound)?,
        frame.end_bound.as_ref().map_or(Ok(WindowFrameBound::CurrentRow), bound)?,
    );
    let place = |bound: &WindowFrameBound| match bound {
        WindowFrameBound::CurrentRow => 0,
        WindowFrameBound::Preceding(distance) => -distance.to_string().parse().unwrap_or(i64::MAX),
        WindowFrameBound::Following(distance) => distance.to_string().parse().unwrap_or(i64::MAX),
    };
    if place(&start) > place(&end) || place(&start) == i64::MAX || place(&end) == -i64::MAX {
        return refuse("a frame that ends before it starts");
    }
    Ok((WindowFrame::new_bounds(units, start, end), keys))
}
