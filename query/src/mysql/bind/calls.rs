//! Calls of functions: those with a syntax of their own, aggregates, and the rest.

use datafusion::sql::sqlparser::ast::{
    self, CeilFloorKind, DateTimeField, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, TrimWhereField,
};

use super::{Binder, Block, expr, quoted};
use crate::Error;
use crate::mysql::aggregates::{self, Aggregate};
use crate::mysql::functions::{self, intervals};
use crate::mysql::{Result, Typed, compare, refuse};
use crate::sql::setting::GROUP_CONCAT_BYTES;

/// What is between a call's parentheses.
#[derive(Default)]
pub(super) struct Arguments<'a> {
    pub(super) values: Vec<&'a ast::Expr>,
    is_star: bool,
    is_distinct: bool,
    order: &'a [ast::OrderByExpr],
    separator: Option<&'a ast::Value>,
}

impl<'a> Arguments<'a> {
    /// `None` if the call has syntax that MySQL's function of this name does not.
    fn of(name: &str, call: &'a ast::Function) -> Option<Self> {
        let mut all = Self::default();
        let is_plain = call.filter.is_none() && call.null_treatment.is_none() && call.within_group.is_empty();
        let list = match (&call.parameters, &call.args) {
            (FunctionArguments::None, FunctionArguments::List(list)) if is_plain => list,
            (FunctionArguments::None, FunctionArguments::None) if is_plain => return Some(all),
            _ => return None,
        };
        all.is_distinct = list.duplicate_treatment == Some(ast::DuplicateTreatment::Distinct);
        for arg in &list.args {
            match arg {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => all.values.push(value),
                FunctionArg::Unnamed(FunctionArgExpr::Wildcard)
                    if name == "count" && list.args.len() == 1 =>
                {
                    all.is_star = true
                }
                _ => return None,
            }
        }
        for clause in &list.clauses {
            match clause {
                FunctionArgumentClause::OrderBy(order) if name == "group_concat" => all.order = order,
                FunctionArgumentClause::Separator(text) if name == "group_concat" => {
                    all.separator = Some(&text.value)
                }
                _ => return None,
            }
        }
        (!all.is_distinct || (aggregates::NAMES.contains(&name) && !all.is_star)).then_some(all)
    }
}

impl Binder<'_> {
    pub(super) fn apply<'e>(
        &mut self,
        name: &str,
        args: impl IntoIterator<Item = &'e ast::Expr>,
        block: Block<'_>,
    ) -> Result<Typed> {
        functions::call(name, self.exprs(args, block)?, &self.environment)
    }

    pub(super) fn call(&mut self, call: &ast::Expr, block: Block<'_>) -> Result<Typed> {
        use ast::Expr as E;
        const PLAIN: CeilFloorKind = CeilFloorKind::DateTimeField(DateTimeField::NoDateTime);
        match call {
            E::Function(function) => self.function(function, block),
            E::Ceil { expr, field } if *field == PLAIN => self.apply("ceil", [&**expr], block),
            E::Floor { expr, field } if *field == PLAIN => self.apply("floor", [&**expr], block),
            E::Position { expr, r#in } => self.apply("locate", [&**expr, r#in], block),
            E::Substring { expr, substring_from: Some(from), substring_for, .. } => {
                self.apply("substring", [&**expr, from].into_iter().chain(substring_for.as_deref()), block)
            }
            E::Trim { trim_where, trim_what, expr, trim_characters: None } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    Some(TrimWhereField::Both) | None => "trim",
                };
                self.apply(name, [&**expr].into_iter().chain(trim_what.as_deref()), block)
            }
            E::Extract { field, expr, .. } => intervals::extract(
                &field.to_string().to_lowercase(),
                self.expr(expr, block)?,
                &self.environment,
            ),
            other => refuse(quoted(other)),
        }
    }

    fn function(&mut self, call: &ast::Function, block: Block<'_>) -> Result<Typed> {
        let name = super::parts(&call.name).join(".").to_lowercase();
        let Some(args) = Arguments::of(&name, call) else { return refuse(quoted(call)) };
        if let Some(window) = &call.over {
            return self.window_call(&name, &args, window, block);
        }
        let unit =
            |unit: &ast::Expr| unit.to_string().to_lowercase().trim_start_matches("sql_tsi_").to_owned();
        match (name.as_str(), &args.values[..], block.calls) {
            ("date_add" | "adddate", [date, ast::Expr::Interval(span)], _) => {
                self.shift(date, span, 1, block)
            }
            ("date_sub" | "subdate", [date, ast::Expr::Interval(span)], _) => {
                self.shift(date, span, -1, block)
            }
            ("timestampadd", [name, count, date], _) => {
                intervals::add(self.expr(date, block)?, self.expr(count, block)?, &unit(name), 1)
            }
            ("timestampdiff", [name, start, end], _) => {
                intervals::difference(&unit(name), self.expr(start, block)?, self.expr(end, block)?)
            }
            ("grouping", [key], Some(calls)) => {
                let key = self.expr(key, Block { calls: None, ..block })?;
                Ok(calls.grouping(self, key))
            }
            // Where nothing is grouped, it is no aggregate.
            ("any_value", [value], calls) if calls.is_none_or(|calls| !calls.has_groups) => {
                self.expr(value, block)
            }
            (name, _, Some(calls)) if aggregates::NAMES.contains(&name) => {
                let inside =
                    Block { calls: None, grouped: None, allows_windows: false, is_filter: false, ..block };
                let aggregate = self.aggregate(&args, inside)?;
                if aggregate.args.iter().any(|arg| arg.expr.contains_outer()) {
                    return refuse("an aggregate of an enclosing query's column");
                }
                aggregate.build(name, &mut |function, value, distinct, data_type| {
                    Ok(calls.aggregate(self, function, value, distinct, &data_type))
                })
            }
            _ => self.apply(&name, args.values, block),
        }
    }

    pub(super) fn aggregate(&mut self, args: &Arguments<'_>, block: Block<'_>) -> Result<Aggregate> {
        let values =
            if args.is_star { vec![Typed::int(1)] } else { self.exprs(args.values.iter().copied(), block)? };
        let mut order = Vec::new();
        for each in args.order {
            let key = match super::select::position(&each.expr, values.len())? {
                Some(at) => values[at].clone(),
                None => self.expr(&each.expr, block)?,
            };
            order.push((compare::order_key(key)?, super::select::ascends(each)?));
        }
        let separator = args.separator.map_or(Ok(Typed::string(",")), expr::constant)?;
        Ok(Aggregate {
            args: values,
            distinct: args.is_distinct,
            order,
            separator: separator
                .constant_text()
                .ok_or_else(|| Error::invalid("a SEPARATOR must be text"))?
                .into(),
            max_bytes: self.environment.settings.group_concat_max_len.unwrap_or(GROUP_CONCAT_BYTES),
        })
    }
}
