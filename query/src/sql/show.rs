//! The `SHOW` statements, parsed.

use datafusion::sql::sqlparser::ast::{
    ShowStatementFilter, ShowStatementFilterPosition, ShowStatementOptions, Statement,
};

use super::single_name;
use crate::Error;

/// A listing of the catalog, with an optional `LIKE` pattern.
pub(crate) enum Show {
    Databases { like: Option<String> },
    Tables { database: Option<String>, like: Option<String> },
}

/// `None` if the statement is no listing.
pub(super) fn parse(statement: &Statement) -> Result<Option<Show>, Error> {
    Ok(Some(match statement {
        Statement::ShowDatabases { show_options, .. } | Statement::ShowSchemas { show_options, .. } => {
            Show::Databases { like: like_pattern(show_options)? }
        }
        Statement::ShowTables { show_options, .. } => {
            let parent = show_options.show_in.as_ref().and_then(|within| within.parent_name.as_ref());
            Show::Tables { database: parent.map(single_name).transpose()?, like: like_pattern(show_options)? }
        }
        _ => return Ok(None),
    }))
}

fn like_pattern(options: &ShowStatementOptions) -> Result<Option<String>, Error> {
    use ShowStatementFilterPosition::{Infix, Suffix};
    let plain = options.starts_with.is_none() && options.limit.is_none();
    match &options.filter_position {
        None if plain => Ok(None),
        Some(Infix(ShowStatementFilter::Like(like)) | Suffix(ShowStatementFilter::Like(like))) if plain => {
            Ok(Some(like.clone()))
        }
        _ => Err(Error::unsupported("SHOW can be filtered only with LIKE")),
    }
}
