//! Holds the stand-in to TiKV's protocol from outside: through the official client, through bare
//! gRPC and HTTP where that client hides too much, and through a scripted learner.

mod client;
mod learner;
mod pd;
mod percolator;
mod wire;

use std::time::Duration;

use tideline_rowstore::{Options, RowStore};
use tikv_client::TransactionClient;

/// Only a hung test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

async fn start(options: Options) -> (RowStore, TransactionClient) {
    let store = RowStore::start(options).await.unwrap();
    let client = TransactionClient::new(vec![store.pd_addr().to_string()]).await.unwrap();
    (store, client)
}

async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENCE, polling).await.expect("the condition never held");
}
