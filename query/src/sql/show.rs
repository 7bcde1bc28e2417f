//! The `SHOW` statements and `DESCRIBE`, parsed.

use datafusion::sql::sqlparser::ast::{
    ObjectName, ShowStatementFilter, ShowStatementFilterPosition, ShowStatementOptions, Statement,
};

use super::single_name;
use crate::Error;

/// A listing, of the rows whose first column is `like` a pattern.
pub(crate) struct Show {
    pub(crate) subject: Subject,
    pub(crate) like: Option<String>,
}

/// With `is_full`, a listing has more columns.
pub(crate) enum Subject {
    Databases,
    Tables { database: Option<String>, is_full: bool },
    Columns { database: Option<String>, table: String, is_full: bool },
    Variables,
}

/// `None` if the statement is no listing.
pub(super) fn parse(statement: &Statement) -> Result<Option<Show>, Error> {
    let (subject, like) = match statement {
        Statement::ShowDatabases { show_options, .. } | Statement::ShowSchemas { show_options, .. } => {
            (Subject::Databases, pattern_in(show_options)?)
        }
        Statement::ShowTables { show_options, full, .. } => {
            let database = parent(show_options).map(single_name).transpose()?;
            (Subject::Tables { database, is_full: *full }, pattern_in(show_options)?)
        }
        Statement::ShowColumns { show_options, full, .. } => {
            let table = parent(show_options).ok_or_else(|| Error::invalid("SHOW COLUMNS needs a table"))?;
            (columns(table, *full)?, pattern_in(show_options)?)
        }
        Statement::ExplainTable { table_name, .. } => (columns(table_name, false)?, None),
        Statement::ShowVariables { filter, global: false, .. } => {
            (Subject::Variables, filter.as_ref().map(pattern).transpose()?)
        }
        Statement::ShowVariables { .. }
        | Statement::ShowVariable { .. }
        | Statement::ShowCreate { .. }
        | Statement::ShowStatus { .. }
        | Statement::ShowCollation { .. }
        | Statement::ShowCharset(_)
        | Statement::ShowFunctions { .. }
        | Statement::ShowViews { .. } => {
            return Err(Error::unsupported(format!("{:.80} is not supported", statement.to_string())));
        }
        _ => return Ok(None),
    };
    Ok(Some(Show { subject, like }))
}

fn parent(options: &ShowStatementOptions) -> Option<&ObjectName> {
    options.show_in.as_ref()?.parent_name.as_ref()
}

fn columns(table: &ObjectName, is_full: bool) -> Result<Subject, Error> {
    let part = |at: usize| single_name(&ObjectName(table.0[at..].to_vec()));
    Ok(match &table.0[..] {
        [database, _, ..] => {
            let database = Some(single_name(&ObjectName(vec![database.clone()]))?);
            Subject::Columns { database, table: part(1)?, is_full }
        }
        _ => Subject::Columns { database: None, table: part(0)?, is_full },
    })
}

fn pattern_in(options: &ShowStatementOptions) -> Result<Option<String>, Error> {
    use ShowStatementFilterPosition::{Infix, Suffix};
    if options.starts_with.is_some() || options.limit.is_some() {
        return Err(only_like());
    }
    options.filter_position.as_ref().map(|(Infix(filter) | Suffix(filter))| pattern(filter)).transpose()
}

fn pattern(filter: &ShowStatementFilter) -> Result<String, Error> {
    if let ShowStatementFilter::Like(like) = filter { Ok(like.clone()) } else { Err(only_like()) }
}

fn only_like() -> Error {
    Error::unsupported("SHOW can be filtered only with LIKE; query information_schema instead")
}
