//! A client's settings and open transaction, and which part of the playground runs each statement.
//!
//! As in TiDB, a failed statement leaves its transaction open and unchanged, while DDL and `BEGIN` commit it.
//! A conflict ends the transaction.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::sql::sqlparser::ast::{ContextModifier, Expr, ObjectName, Set, Statement};
use tideline_codec::row::RowFormat;
use tideline_query::{Error, ErrorKind, Session, Write, Writer};

use crate::catalog::Table;
use crate::sql::{self, Context, Ddl, Dml, Extension, refuse_rest};
use crate::txn::{Mode, Protocol, Retry, Txn};
use crate::{Playground, Result};

const MAX_DDL_PAUSE_MILLIS: u64 = 60_000;

#[derive(Default)]
struct State {
    settings: Settings,
    txn: Option<Txn>,
    /// The definitions that the transaction has written under.
    written: Vec<Arc<Table>>,
}

impl Drop for State {
    /// Frees the locks of a client that went away.
    fn drop(&mut self) {
        if let (Some(txn), Ok(runtime)) = (self.txn.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(txn.rollback());
        }
    }
}

/// The defaults are TiDB's.
#[derive(Clone, Copy, Default)]
struct Settings {
    protocol: Protocol,
    row_format: RowFormat,
    takes_invalid_dates: bool,
    ddl_pause: Duration,
}

impl Settings {
    fn assign(&mut self, scope: Option<ContextModifier>, name: &ObjectName, value: &Expr) -> Result<()> {
        let (name, value) = (name.to_string().to_lowercase(), value.to_string().to_lowercase());
        let name = name.trim_start_matches("@@").trim_start_matches("session.");
        let value = value.trim_matches(['\'', '"']);
        if scope == Some(ContextModifier::Global) {
            return Err(Error::unsupported("SET GLOBAL is not supported"));
        }
        let expected = |values: &str| Error::invalid(format!("{name} is {values}, not {value}"));
        let switch = || match value {
            "1" | "on" | "true" | "default" => Ok(true),
            "0" | "off" | "false" => Ok(false),
            _ => Err(expected("ON or OFF")),
        };
        match (name, value) {
            ("tidb_enable_async_commit", _) => self.protocol.async_commit = switch()?,
            ("tidb_enable_1pc", _) => self.protocol.one_phase = switch()?,
            ("tidb_txn_mode", "pessimistic" | "default") => self.protocol.mode = Mode::Pessimistic,
            ("tidb_txn_mode", "optimistic" | "") => self.protocol.mode = Mode::Optimistic,
            ("tidb_txn_mode", _) => return Err(expected("'optimistic' or 'pessimistic'")),
            ("tidb_row_format_version", "1") => self.row_format = RowFormat::V1,
            ("tidb_row_format_version", "2" | "default") => self.row_format = RowFormat::V2,
            ("tidb_row_format_version", _) => return Err(expected("1 or 2")),
            ("sql_mode", "allow_invalid_dates") => self.takes_invalid_dates = true,
            ("sql_mode", "default") => self.takes_invalid_dates = false,
            ("sql_mode", _) => return Err(expected("DEFAULT or 'ALLOW_INVALID_DATES'")),
            ("playground_ddl_pause", _) => {
                let millis = value.parse().ok().filter(|millis| *millis <= MAX_DDL_PAUSE_MILLIS);
                let millis =
                    millis.ok_or_else(|| expected(&format!("0 to {MAX_DDL_PAUSE_MILLIS} milliseconds")))?;
                self.ddl_pause = Duration::from_millis(millis);
            }
            _ => return Err(Error::unsupported(format!("the variable {name} is not supported"))),
        }
        Ok(())
    }

    fn with(mut self, set: &Set) -> Result<Self> {
        match set {
            Set::SingleAssignment { scope, variable, values, .. } if values.len() == 1 => {
                self.assign(*scope, variable, &values[0])?;
            }
            Set::MultipleAssignments { assignments } => {
                assignments.iter().try_for_each(|each| self.assign(each.scope, &each.name, &each.value))?;
            }
            other => return Err(Error::unsupported(format!("{other} is not supported"))),
        }
        Ok(self)
    }
}

#[async_trait]
impl Writer for Playground {
    async fn write(&self, write: Write, session: &mut Session) -> Result<u64> {
        let (database, shared) = (session.database.clone(), session.settings.clone());
        let state = session.writer_state::<State>();
        let Settings { row_format: format, takes_invalid_dates, ddl_pause, .. } = state.settings;
        let evaluator = self.evaluator.under(&shared, takes_invalid_dates);
        let context = Context { catalog: &self.catalog, evaluator, database: &database, format, ddl_pause };
        let outcome = match write {
            Write::Parsed(statement) => self.run(*statement, &context, state).await,
            Write::Unparsed { sql, error } => match Extension::parse(&sql) {
                Some(Extension::Begin(mode)) => self.begin(mode, state).await.map(|()| 0),
                Some(Extension::Split { table, rows }) => context.split(&table, rows).await,
                Some(Extension::Ddl(ddl)) => self.run_ddl(ddl, &context, state).await.map(|()| 0),
                None => Err(error),
            },
        };
        session.in_transaction = state.txn.is_some();
        outcome
    }
}

impl Playground {
    /// Runs one statement that is not a query, and returns the number of rows that it affected.
    pub async fn execute(&self, sql: &str, session: &mut Session) -> Result<u64> {
        let unparsed = |error| Write::Unparsed { sql: sql.into(), error };
        self.write(sql::parse(sql).map(Box::new).map_or_else(unparsed, Write::Parsed), session).await
    }

    async fn run(&self, statement: Statement, context: &Context<'_>, state: &mut State) -> Result<u64> {
        match statement {
            Statement::Insert(insert) => return self.change(Dml::insert(insert)?, context, state).await,
            Statement::Update(update) => return self.change(Dml::update(update)?, context, state).await,
            Statement::Delete(delete) => return self.change(Dml::delete(delete)?, context, state).await,
            Statement::Set(set) => state.settings = state.settings.with(&set)?,
            Statement::StartTransaction { .. } => {
                refuse_rest(&statement, "BEGIN START TRANSACTION WORK READ WRITE")?;
                self.begin(state.settings.protocol.mode, state).await?;
            }
            Statement::Commit { .. } => {
                refuse_rest(&statement, "COMMIT")?;
                // A client that reconnected has lost its transaction, and must not think that it committed.
                if state.txn.is_none() {
                    return Err(Error::new(ErrorKind::Refused, "no transaction is open"));
                }
                self.commit_open(state).await?;
            }
            Statement::Rollback { .. } => {
                refuse_rest(&statement, "ROLLBACK")?;
                if let Some(txn) = state.txn.take() {
                    txn.rollback().await;
                }
            }
            other => self.run_ddl(Ddl::new(other)?, context, state).await?,
        }
        Ok(0)
    }

    async fn run_ddl(&self, ddl: Ddl, context: &Context<'_>, state: &mut State) -> Result<()> {
        self.commit_open(state).await?;
        ddl.run(context).await
    }

    async fn begin(&self, mode: Mode, state: &mut State) -> Result<()> {
        self.commit_open(state).await?;
        state.written.clear();
        state.txn = Some(self.cluster.begin(Protocol { mode, ..state.settings.protocol }).await?);
        Ok(())
    }

    async fn commit_open(&self, state: &mut State) -> Result<()> {
        match state.txn.take() {
            Some(txn) => self.catalog.commit(txn, &state.written).await,
            None => Ok(()),
        }
    }

    async fn change(&self, dml: Dml, context: &Context<'_>, state: &mut State) -> Result<u64> {
        if let Some(mut txn) = state.txn.take() {
            let outcome = dml.run(context, &mut txn).await;
            match &outcome {
                Err(error) if error.kind == ErrorKind::Conflict => txn.rollback().await,
                _ => state.txn = Some(txn),
            }
            let (count, table) = outcome?;
            if !state.written.iter().any(|known| Arc::ptr_eq(known, &table)) {
                state.written.push(table);
            }
            return Ok(count);
        }
        // As in TiDB, the first attempt is optimistic in either mode.
        let protocol = state.settings.protocol;
        let (mut mode, mut retry) = (Mode::Optimistic, Retry::new(ErrorKind::Conflict));
        loop {
            let mut txn = self.cluster.begin(Protocol { mode, ..protocol }).await?;
            let outcome = dml.run(context, &mut txn).await;
            match self.catalog.conclude(txn, outcome).await {
                Ok(count) => return Ok(count),
                Err(error) => retry.after(error).await?,
            }
            mode = protocol.mode;
        }
    }
}
