//! Flight SQL's metadata calls. There is one catalog, named as in MySQL; its schemas are the databases.

use arrow::array::RecordBatch;
use arrow_flight::error::FlightError;
use arrow_flight::sql::metadata::SqlInfoDataBuilder;
use arrow_flight::sql::{Command, SqlInfo, SqlSupportedTransaction};

use super::encode::plain_schema;
use crate::listing::{self, CATALOG};
use crate::{Engine, Error};

const TABLE_TYPE: &str = "TABLE";

pub(super) async fn answer(engine: &Engine, command: Command) -> Result<RecordBatch, Error> {
    let batch = match command {
        Command::CommandGetSqlInfo(request) => {
            sql_info().build().and_then(|all| request.into_builder(&all).build())
        }
        Command::CommandGetCatalogs(request) => {
            let mut builder = request.into_builder();
            builder.append(CATALOG);
            builder.build()
        }
        Command::CommandGetTableTypes(request) => {
            let mut builder = request.into_builder();
            builder.append(TABLE_TYPE);
            builder.build()
        }
        Command::CommandGetDbSchemas(request) => {
            let mut builder = request.into_builder();
            for database in listing::databases(&*engine.fresh_catalog().await?) {
                builder.append(CATALOG, database);
            }
            builder.build()
        }
        Command::CommandGetTables(request) => {
            let mut builder = request.into_builder();
            for table in listing::tables(&*engine.fresh_catalog().await?) {
                let schema = plain_schema(&table.schema);
                builder.append(CATALOG, table.database, table.name, TABLE_TYPE, &schema).map_err(failed)?;
            }
            builder.build()
        }
        other => return Err(super::service::unsupported(&other)),
    };
    batch.map_err(failed)
}

fn failed(error: FlightError) -> Error {
    Error::invalid(error)
}

fn sql_info() -> SqlInfoDataBuilder {
    let mut info = SqlInfoDataBuilder::new();
    info.append(SqlInfo::FlightSqlServerName, "Tideline");
    info.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
    info.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
    info.append(SqlInfo::FlightSqlServerSql, true);
    info.append(SqlInfo::FlightSqlServerSubstrait, false);
    info.append(SqlInfo::FlightSqlServerCancel, false);
    // Offering Flight's own transactions would make ADBC open one on every connection.
    info.append(SqlInfo::FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
    info.append(SqlInfo::SqlIdentifierQuoteChar, "`");
    info
}
