//! One table of a test's cluster, reached over TiKV's protocol: for its regions and stored bytes, and for
//! transactions that stop half-way. The table has an integer primary key.

use anyhow::{Context as _, Result, ensure};
use tideline_bench::server::Server;
use tideline_cluster::Pd;
use tideline_codec::key;
use tideline_proto::kvrpcpb::{CommitRequest, Context, GetRequest, Mutation, Op, PrewriteRequest};
use tideline_proto::metapb::{Peer, Region};
use tideline_proto::tikvpb::tikv_client::TikvClient;
use tonic::transport::Channel;

use crate::fixture::eventually;

pub struct Table {
    pub pd: Pd,
    id: i64,
}

/// Sends the request that `$request` makes of a `Context` to the leader of a row, until the route is right.
macro_rules! call_leader {
    ($table:expr, $row:expr, $method:ident, $request:expr) => {
        eventually(stringify!($method), async || {
            let (mut leader, context) = $table.leader($row).await?;
            let response = leader.$method($request(Some(context))).await?.into_inner();
            Ok(response.region_error.is_none().then_some(response))
        })
        .await?
    };
}

impl Table {
    pub async fn find(playground: &Server, name: &str) -> Result<Self> {
        let mut session = playground.session().await?;
        // A fresh read brings the server's catalog up to date.
        session.query(&format!("SELECT count(*) FROM {name}")).await?;
        let id = session.table_status(name, "table_id").await?;
        Ok(Self { pd: Pd::connect(&[playground.pd_addr().await?]).await?, id })
    }

    pub fn key(&self, row: i64) -> Vec<u8> {
        key::record(self.id, &key::int_handle(row))
    }

    pub async fn timestamp(&self) -> Result<u64> {
        Ok(self.pd.timestamp().await?.get().0)
    }

    /// The region that holds a row, and its leader.
    pub async fn region(&self, row: i64) -> Result<(Region, Peer)> {
        let [start, end] = [row, row + 1].map(|row| key::encode(&self.key(row)).into());
        eventually("PD to know the region", async || {
            let found = self.pd.regions(&start, &end).await?.into_iter().next();
            let found = found.and_then(|found| found.region.zip(found.leader));
            Ok(found.filter(|(region, leader)| region.start_key <= start && leader.id != 0))
        })
        .await
    }

    /// The stored value of a row.
    pub async fn get(&self, row: i64) -> Result<Vec<u8>> {
        let version = self.timestamp().await?;
        let request = |context| GetRequest { context, key: self.key(row).into(), version };
        let response = call_leader!(self, row, kv_get, request);
        ensure!(response.error.is_none() && !response.not_found, "{response:?}");
        Ok(response.value.into())
    }

    /// Locks a row with its new value. `lock` gives the start, the primary and the lock's properties. Returns
    /// the least commit timestamp, if the commit is async.
    pub async fn prewrite(&self, row: i64, value: &[u8], lock: &PrewriteRequest) -> Result<u64> {
        let put = Mutation { op: Op::Put.into(), key: self.key(row).into(), value: value.to_vec().into() };
        let request = |context| PrewriteRequest { context, mutations: vec![put.clone()], ..lock.clone() };
        let response = call_leader!(self, row, kv_prewrite, request);
        ensure!(response.errors.is_empty(), "{response:?}");
        Ok(response.min_commit_ts)
    }

    /// Commits one locked row at a fresh timestamp.
    pub async fn commit(&self, row: i64, start_version: u64) -> Result<()> {
        let commit_version = self.timestamp().await?;
        let request = |context| CommitRequest {
            context,
            start_version,
            keys: vec![self.key(row).into()],
            commit_version,
        };
        let response = call_leader!(self, row, kv_commit, request);
        ensure!(response.error.is_none(), "{response:?}");
        Ok(())
    }

    async fn leader(&self, row: i64) -> Result<(TikvClient<Channel>, Context)> {
        let (region, leader) = self.region(row).await?;
        let address = self.pd.store(leader.store_id).await?.address;
        let client =
            TikvClient::connect(format!("http://{address}")).await.context("cannot reach the leader")?;
        let (region_id, region_epoch) = (region.id, region.region_epoch);
        Ok((client, Context { region_id, region_epoch, peer: Some(leader), ..Default::default() }))
    }
}
