//! The import service. Lightning, `IMPORT INTO` and BR send their files to every peer of a region, and fail
//! if one does not take them.
//!
//! We keep none: when the log says that files were ingested, the machine asks for a snapshot. But an importer
//! acts on our replies, so each must be one that cannot make it skip data, or ingest what TiKV lacks.

use tideline_cluster::Kv;
use tideline_proto::import_sstpb::import_sst_server::ImportSst;
use tideline_proto::import_sstpb::{
    DownloadRequest, DownloadResponse, IngestResponse, MultiIngestRequest, SetDownloadSpeedLimitRequest,
    SetDownloadSpeedLimitResponse, SwitchModeRequest, SwitchModeResponse, WriteRequest, WriteResponse,
};
use tideline_proto::metapb::RegionEpoch;
use tideline_safets::RegionId;
use tonic::{Request, Response, Result, Status, Streaming};

pub(super) struct Import(pub(super) Kv);

#[tonic::async_trait]
impl ImportSst for Import {
    /// Importers use the list of files from the leader's reply alone.
    async fn write(&self, request: Request<Streaming<WriteRequest>>) -> Result<Response<WriteResponse>> {
        let mut chunks = request.into_inner();
        while chunks.message().await?.is_some() {}
        Ok(Response::new(WriteResponse::default()))
    }

    /// No reply can be made up. If one peer says `is_empty`, older BR skips the region and reports success.
    /// Any peer's range may be the one that is ingested, even if TiKV found the file empty and kept nothing.
    ///
    /// So the leader's store does our download too, and we pass on its reply. That copy has a name of its
    /// own, to leave the real one alone, and a stale epoch, so that TiKV never ingests it and soon deletes it.
    async fn download(&self, request: Request<DownloadRequest>) -> Result<Response<DownloadResponse>> {
        let mut request = request.into_inner();
        let file =
            request.sst.as_mut().ok_or_else(|| Status::invalid_argument("a download must name its file"))?;
        file.uuid = rand::random::<[u8; 16]>().to_vec().into();
        file.region_epoch = Some(RegionEpoch::default());
        let leader = self.0.import_client(RegionId(file.region_id)).await;
        let mut leader = leader
            .map_err(|error| Status::unavailable(format!("Tideline cannot relay a download: {error}")))?;
        Ok(Response::new(leader.download(request).await?.into_inner()))
    }

    /// BR that knows this call passes over an empty reply, and takes the range from the other peers.
    async fn batch_download(&self, _: Request<DownloadRequest>) -> Result<Response<DownloadResponse>> {
        Ok(Response::new(DownloadResponse { is_empty: true, ..DownloadResponse::default() }))
    }

    /// Importers ask with no files, to learn whether the call exists.
    async fn multi_ingest(&self, request: Request<MultiIngestRequest>) -> Result<Response<IngestResponse>> {
        if request.get_ref().ssts.is_empty() {
            return Ok(Response::new(IngestResponse::default()));
        }
        Err(Status::failed_precondition("a Tideline replica leads no region, so it cannot ingest files"))
    }

    async fn switch_mode(&self, _: Request<SwitchModeRequest>) -> Result<Response<SwitchModeResponse>> {
        Ok(Response::new(SwitchModeResponse {}))
    }

    async fn set_download_speed_limit(
        &self,
        _: Request<SetDownloadSpeedLimitRequest>,
    ) -> Result<Response<SetDownloadSpeedLimitResponse>> {
        Ok(Response::new(SetDownloadSpeedLimitResponse {}))
    }
}
