//! Functions that choose among their arguments, and those that describe the session.

use datafusion::logical_expr::{Case, Expr, Operator};

use super::{Call, Entry, MANY};
use crate::mysql::compare::{self, compare};
use crate::mysql::convert::{self, to_bool, unify};
use crate::mysql::kernel::Kernel;
use crate::mysql::text::Text;
use crate::mysql::{Result, Type, Typed, refuse};

pub(super) const FUNCTIONS: &[Entry] = &[
    ("if", 3..=3, |call| case(vec![(call.arg(0), call.arg(1))], call.arg(2))),
    ("ifnull", 2..=2, first_value),
    ("coalesce", 1..=MANY, first_value),
    ("nullif", 2..=2, |call| {
        case(vec![(compare(call.arg(0), Operator::Eq, call.arg(1))?, Typed::null())], call.arg(0))
    }),
    ("isnull", 1..=1, |call| Ok(Typed::bool(call.arg(0).expr.is_null()))),
    ("greatest least", 2..=MANY, extreme),
    ("database schema", 0..=0, |call| Ok(Typed::string(call.environment.database))),
    ("version", 0..=0, |_| Ok(Typed::string(concat!("8.0.11-Tideline-", env!("CARGO_PKG_VERSION"))))),
];

/// The result beside the first condition that is true.
pub(in crate::mysql) fn case(branches: Vec<(Typed, Typed)>, otherwise: Typed) -> Result<Typed> {
    let (conditions, mut results): (Vec<_>, Vec<_>) = branches.into_iter().unzip();
    results.push(otherwise);
    let mut results = unify(results)?;
    let Some(otherwise) = results.pop().filter(|last| !matches!(last.ty, Type::Null)) else {
        return Ok(Typed::null());
    };
    let branch =
        |(condition, result): (Typed, Typed)| Ok((to_bool(condition)?.expr.into(), result.expr.into()));
    let branches = conditions.into_iter().zip(results).map(branch).collect::<Result<_>>()?;
    Ok(Typed::new(Expr::Case(Case::new(None, branches, Some(otherwise.expr.into()))), otherwise.ty))
}

fn first_value(call: &Call<'_>) -> Result<Typed> {
    let last = call.args.len() - 1;
    let branch = |value: &Typed| (Typed::bool(value.expr.clone().is_not_null()), value.clone());
    if last == 0 {
        Ok(call.arg(0))
    } else {
        case(call.args[..last].iter().map(branch).collect(), call.arg(last))
    }
}

/// NULL if any argument is.
fn extreme(call: &Call<'_>) -> Result<Typed> {
    let all =
        |test: fn(&Type) -> bool| call.args.iter().all(|arg| test(&arg.ty) || matches!(arg.ty, Type::Null));
    let values = match () {
        () if all(|ty| ty.is_number() && !matches!(ty, Type::Year | Type::Bit)) => {
            call.rest(0, |arg| match arg.ty {
                Type::Bool => convert::to_number(arg),
                _ => Ok(arg),
            })?
        }
        () if all(Type::has_date)
            || all(|ty| matches!(ty, Type::Time(_)))
            || all(|ty| matches!(ty, Type::Text(_))) =>
        {
            call.args.clone()
        }
        () => return refuse(format!("{} of values of different kinds", call.name.to_uppercase())),
    };
    let values = unify(values)?;
    let (ty, count, is_greatest) = (values[0].ty.clone(), values.len(), call.name == "greatest");
    let keys = values.iter().cloned().map(compare::order_key).collect::<Result<Vec<_>>>()?;
    let result = match &ty {
        Type::Text(_) => Type::Text(Text::common(&values)?),
        other => other.clone(),
    };
    Ok(Kernel::new(call.name, [values, keys].concat(), result).strict(move |row| {
        let order = |a: usize, b: usize| match ty {
            Type::Text(_) => row.bytes(count + a).cmp(row.bytes(count + b)),
            Type::Float | Type::Double => (row.real(a) + 0.0).total_cmp(&(row.real(b) + 0.0)),
            _ => row.digits(a).cmp(&row.digits(b)),
        };
        let best = (1..count).fold(0, |best, at| {
            if order(at, best).is_ne() && order(at, best).is_gt() == is_greatest { at } else { best }
        });
        Ok(match ty {
            Type::Text(_) => row.bytes(best).into(),
            Type::Float | Type::Double => row.real(best).into(),
            _ => row.digits(best).into(),
        })
    }))
}
