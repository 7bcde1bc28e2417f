//! `CREATE VIEW` and `DROP VIEW`. A server with a writer puts a view in the cluster's schema, as TiDB does. One
//! without keeps it for the session.

use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, CreateView, ObjectType, ViewColumnDef};

use crate::plan::Query;
use crate::session::{Scope, SessionView};
use crate::sql::single_name;
use crate::{Engine, Error, ErrorKind, Session, Write};

/// The most views in a session.
const MAX_VIEWS: usize = 64;

impl Engine {
    /// Checks the query of a `CREATE VIEW` and names its columns, which a writer cannot do. Any other write is
    /// left as it is.
    pub(crate) async fn complete_view(&self, mut write: Write, scope: &Scope) -> Result<Write, Error> {
        if let Write::Parsed(statement) = &mut write
            && let ast::Statement::CreateView(create) = &mut **statement
        {
            let column =
                |name: String| ViewColumnDef { name: name.as_str().into(), data_type: None, options: None };
            create.columns = self.view_columns(create, scope).await?.into_iter().map(column).collect();
        }
        Ok(write)
    }

    /// Makes or drops a view of the session. Returns whether `write` is such a statement.
    pub(crate) async fn change_view(&self, write: &Write, session: &mut Session) -> Result<bool, Error> {
        let Write::Parsed(statement) = write else { return Ok(false) };
        let mut views = session.views.to_vec();
        let mut remove = |name: &str| views.extract_if(.., |view| view.name == name).count() > 0;
        match &**statement {
            ast::Statement::CreateView(create) if create.materialized || create.if_not_exists => {
                return Err(Error::unsupported("only CREATE [OR REPLACE] VIEW is supported"));
            }
            ast::Statement::CreateView(create) => {
                let name = single_name(&create.name)?.to_lowercase();
                if remove(&name) && !create.or_replace {
                    return Err(Error::new(ErrorKind::AlreadyExists, format!("view {name} exists")));
                }
                if views.len() >= MAX_VIEWS {
                    return Err(Error::new(
                        ErrorKind::Exhausted,
                        format!("this session has {MAX_VIEWS} views"),
                    ));
                }
                let earlier = Scope { views: views.as_slice().into(), ..session.scope() };
                let (columns, query) =
                    (self.view_columns(create, &earlier).await?, Arc::new(*create.query.clone()));
                views.push(SessionView { name, columns, database: session.database.clone(), query });
            }
            ast::Statement::Drop { object_type: ObjectType::View, names, if_exists, .. } => {
                for name in names {
                    if !remove(&single_name(name)?.to_lowercase()) && !if_exists {
                        return Err(Error::new(
                            ErrorKind::NotFound,
                            format!("this session has no view {name}"),
                        ));
                    }
                }
            }
            _ => return Ok(false),
        }
        session.views = views.into();
        Ok(true)
    }

    async fn view_columns(&self, create: &CreateView, scope: &Scope) -> Result<Vec<String>, Error> {
        let schema = self.describe(&Query::new(*create.query.clone(), None), None, scope).await?;
        match (create.columns.len(), schema.fields().len()) {
            (0, _) => Ok(schema.fields().iter().map(|field| field.name().clone()).collect()),
            (named, found) if named == found => {
                Ok(create.columns.iter().map(|it| it.name.value.clone()).collect())
            }
            (named, found) => {
                Err(Error::invalid(format!("view {} names {named} columns but has {found}", create.name)))
            }
        }
    }
}
