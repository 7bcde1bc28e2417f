//! The stand-in for TiDB: SQL writes become transactions on the row store, in TiDB's formats.
//!
//! It never touches the replica, which learns of every table and row through Raft and the meta keys. It
//! takes only a new cluster with no other SQL layer, so it keeps the schema in memory and never reads it back.
//! What it cannot do as TiDB would, it refuses by name.

mod catalog;
mod sample;
mod session;
mod sql;
#[cfg(test)]
mod tests;
mod tpch;
mod txn;

use tideline_codec::schema::DbInfo;
use tideline_query::{Error, ErrorKind};

use crate::catalog::Catalog;
use crate::sql::Evaluator;
use crate::txn::Cluster;

/// The database that exists from the start, and that holds the sample and TPC-H tables.
pub const DEFAULT_DATABASE: &str = "test";

type Result<T, E = Error> = std::result::Result<T, E>;

/// Runs DDL, DML and transactions, as the [`tideline_query::Writer`] of a Flight SQL server.
pub struct Playground {
    cluster: Cluster,
    catalog: Catalog,
    evaluator: Evaluator,
}

impl Playground {
    /// Connects to the cluster of these PD members and creates [`DEFAULT_DATABASE`]. Refuses a cluster that
    /// TiDB or another playground has used.
    pub async fn start(pd: Vec<String>) -> Result<Self> {
        let cluster = Cluster::connect(pd).await?;
        let catalog = Catalog::new(cluster.clone());
        catalog.create_database(DbInfo::new(catalog.allocate_id().await?, DEFAULT_DATABASE)).await?;
        Ok(Self { cluster, catalog, evaluator: Evaluator::new() })
    }
}

fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the row store failed: {cause}"))
}
