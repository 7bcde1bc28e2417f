//! The stand-in for TiDB: SQL writes become transactions on the row store, in TiDB's formats.
//!
//! It never touches the replica, which learns of every table and row through Raft and the meta keys. It
//! assumes a new cluster with no other SQL layer, so it keeps the schema in memory and never reads it back.
//! What it cannot do as TiDB would, it refuses by name.

mod catalog;
mod sample;
mod session;
mod sql;
#[cfg(test)]
mod tests;
mod tpch;
mod txn;

use std::sync::Arc;

use tideline_query::{Error, ErrorKind};
use tideline_rowstore::RowStore;

use crate::catalog::Catalog;
use crate::sql::Evaluator;
use crate::txn::Cluster;

/// The database that exists from the start, and that holds the sample and TPC-H tables.
pub const DEFAULT_DATABASE: &str = "test";

type Result<T, E = Error> = std::result::Result<T, E>;

/// Runs DDL, DML and transactions, as the [`tideline_query::Writer`] of a Flight SQL server.
pub struct Playground {
    store: Arc<RowStore>,
    cluster: Cluster,
    catalog: Catalog,
    evaluator: Evaluator,
}

impl Playground {
    /// Connects to the cluster behind `store`'s PD and creates [`DEFAULT_DATABASE`].
    ///
    /// If `store` has no stores of its own, this waits for as long as it takes a TiKV to join.
    pub async fn start(store: Arc<RowStore>) -> Result<Self> {
        store.bootstrapped().await;
        let cluster = Cluster::connect(store.pd_addr()).await?;
        let catalog = Catalog::new(cluster.clone());
        catalog.create_database(DEFAULT_DATABASE, false).await?;
        Ok(Self { store, cluster, catalog, evaluator: Evaluator::new() })
    }
}

fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the row store failed: {cause}"))
}
