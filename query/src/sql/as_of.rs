//! `AS OF TIMESTAMP`, which the parser does not know. It is cut out of the tokens before they are parsed.
//!
//! A query has one timestamp. As in TiDB, if one of its tables has the clause, all must have the same.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, ObjectName, Query, Spanned, Statement, Visit,
    Visitor,
};
use datafusion::sql::sqlparser::dialect::MySqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Location, TokenWithSpan};

use super::is_word;
use crate::Error;

const WORDS: [&str; 3] = ["AS", "OF", "TIMESTAMP"];
/// Each clause is parsed from a copy of the tokens after it, up to this many.
const MAX_CLAUSE_TOKENS: usize = 1024;

/// The time that a statement asks for. The expressions are evaluated each time that it runs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum AsOf {
    Exactly(Box<Expr>),
    /// `TIDB_BOUNDED_STALENESS(earliest, latest)`.
    Between(Box<[Expr; 2]>),
}

/// A statement's clauses, which are all alike.
pub(super) struct Clauses {
    pub(super) as_of: AsOf,
    places: Vec<Location>,
}

fn misuse() -> Error {
    Error::invalid("a query reads at one time: put the same AS OF TIMESTAMP after each of its tables")
}

/// Removes the clauses from `tokens`, which hold no whitespace.
pub(super) fn take(tokens: &mut Vec<TokenWithSpan>) -> Result<Option<Clauses>, Error> {
    let starts = |rest: &[TokenWithSpan]| {
        rest.get(..WORDS.len()).is_some_and(|three| three.iter().zip(WORDS).all(|(a, b)| is_word(a, b)))
    };
    let (mut clauses, mut kept, mut next) = (None::<Clauses>, 0, 0);
    while next < tokens.len() {
        if !starts(&tokens[next..]) {
            tokens.swap(kept, next);
            (kept, next) = (kept + 1, next + 1);
            continue;
        }
        let rest = tokens[next + WORDS.len()..].iter().take(MAX_CLAUSE_TOKENS).cloned().collect();
        let mut parser = Parser::new(&MySqlDialect {}).with_tokens_with_locations(rest);
        let expr =
            parser.parse_expr().map_err(|error| Error::invalid(format!("AS OF TIMESTAMP: {error}")))?;
        let as_of = AsOf::new(expr)?;
        let found = clauses.get_or_insert_with(|| Clauses { as_of: as_of.clone(), places: Vec::new() });
        if found.as_of != as_of || found.places.len() == MAX_CLAUSE_TOKENS {
            return Err(misuse());
        }
        found.places.push(tokens[next].span.start);
        next += WORDS.len() + parser.index();
    }
    tokens.truncate(kept);
    Ok(clauses)
}

impl AsOf {
    fn new(expr: Expr) -> Result<Self, Error> {
        let Some(arguments) = arguments(&expr, "TIDB_BOUNDED_STALENESS") else {
            return Ok(Self::Exactly(expr.into()));
        };
        let bounds = <[Expr; 2]>::try_from(arguments);
        Ok(Self::Between(
            bounds.map_err(|_| Error::invalid("TIDB_BOUNDED_STALENESS takes two times"))?.into(),
        ))
    }
}

/// The arguments of `expr`, if it is a plain call of the named function.
fn arguments(expr: &Expr, name: &str) -> Option<Vec<Expr>> {
    let Expr::Function(call) = expr else { return None };
    let FunctionArguments::List(list) = &call.args else { return None };
    let plain = |argument: &FunctionArg| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr.clone()),
        _ => None,
    };
    call.name.to_string().eq_ignore_ascii_case(name).then(|| list.args.iter().map(plain).collect())?
}

impl Clauses {
    /// Checks that they stood where they may: one after each table of a query, or one after a `START`.
    pub(super) fn check(&self, statement: &Statement) -> Result<(), Error> {
        let mut tables = Tables::default();
        let _ = statement.visit(&mut tables);
        tables.places.sort();
        let next_tables = tables.places.iter().skip(1).map(Some).chain([None]);
        let mut slots = tables.places.iter().zip(next_tables).zip(&self.places);
        let fits = match statement {
            Statement::Query(_) | Statement::Explain { .. } => {
                tables.places.len() == self.places.len()
                    && slots.all(|((table, next), clause)| {
                        table < clause && next.is_none_or(|next| clause < next)
                    })
            }
            _ if super::begins_read_only(statement) => self.places.len() == 1,
            _ => {
                return Err(Error::invalid("AS OF TIMESTAMP is for queries and START TRANSACTION READ ONLY"));
            }
        };
        if fits { Ok(()) } else { Err(misuse()) }
    }
}

/// Finds where a statement names tables and views.
#[derive(Default)]
struct Tables {
    places: Vec<Location>,
    /// For each enclosing query: its `WITH` names, each with the place from which it can be used.
    defined: Vec<Vec<(String, Location)>>,
}

impl Visitor for Tables {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        let names = query.with.iter().flat_map(|with| {
            with.cte_tables.iter().map(|cte| {
                let from = if with.recursive { cte.alias.name.span } else { cte.closing_paren_token.0.span };
                (cte.alias.name.value.to_lowercase(), from.start)
            })
        });
        self.defined.push(names.collect());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.defined.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, name: &ObjectName) -> ControlFlow<()> {
        let (place, name) = (name.span().start, super::single_name(name).unwrap_or_default().to_lowercase());
        let is_defined = self.defined.iter().flatten().any(|(cte, from)| *cte == name && *from < place);
        self.places.extend((!is_defined && name != "dual").then_some(place));
        ControlFlow::Continue(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::Parsed;

    #[test]
    fn every_table_needs_the_same_clause() {
        let as_of = |sql: &str| Parsed::new(&sql.replace('@', "AS OF TIMESTAMP")).map(|parsed| parsed.as_of);
        for sql in [
            "SELECT * FROM t @ 1",
            "SELECT * FROM t AS a @ NOW() - INTERVAL 5 SECOND, db.u @ NOW() - INTERVAL 5 SECOND WHERE x",
            "WITH t AS (SELECT * FROM t @ '2030-01-01') SELECT * FROM t JOIN u @ '2030-01-01' ON x",
            "EXPLAIN SELECT (SELECT 1 FROM dual) FROM t @ tidb_bounded_staleness(1, 2) LIMIT 1",
            "START TRANSACTION READ ONLY @ 1",
        ] {
            assert!(as_of(sql).unwrap().is_some(), "{sql}");
        }
        assert_eq!(as_of("SELECT '@ 1' AS `of` FROM t").unwrap(), None);
        for sql in [
            "SELECT * FROM t @ 1, u",
            "SELECT * FROM t @ 1, u @ 2",
            "SELECT * FROM t @ 1 @ 1, u",
            "SELECT 1 @ 1 FROM t",
            "SELECT * FROM t @ 1 WHERE x IN (SELECT x FROM u)",
            "SELECT * FROM t @",
            "SELECT * FROM t @ TIDB_BOUNDED_STALENESS(1)",
            "DELETE FROM t @ 1",
            "START TRANSACTION @ 1",
            "SHOW TABLES @ 1",
        ] {
            assert!(as_of(sql).is_err(), "{sql}");
        }
    }
}
