//! Timestamps from PD, over one stream. Callers that wait together share a round trip.
//!
//! A caller never shares a request that was sent before it asked, so its timestamp is above that of every
//! commit that it could have heard of.

use std::sync::Arc;
use std::time::Instant;

use tideline_proto::pdpb::{TsoRequest, TsoResponse};
use tideline_safets::Timestamp;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::clock::Clock;
use crate::pd::{Members, answer, check};
use crate::{Error, Result};

/// Callers past this many wait for room in the queue.
const MAX_WAITING: usize = 4096;

/// A timestamp that PD has issued. Only these may be sent to TiKV: one from the future corrupts its
/// `max_ts`, or makes it panic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IssuedTs(Timestamp);

impl IssuedTs {
    /// Vouches for a timestamp that did not come from [`crate::Pd::timestamp`], as in a recording.
    pub fn vouch_for(timestamp: Timestamp) -> Self {
        Self(timestamp)
    }

    /// The lower of the two. Whatever is below an issued timestamp is as safe to send.
    pub fn at_most(self, limit: Timestamp) -> Self {
        Self(self.0.min(limit))
    }

    /// The timestamp.
    pub fn get(self) -> Timestamp {
        self.0
    }
}

type Waiter = oneshot::Sender<Result<IssuedTs>>;

#[derive(Clone)]
pub(crate) struct Oracle {
    queue: mpsc::Sender<Waiter>,
    pub(crate) clock: Arc<Clock>,
}

struct Stream {
    url: String,
    requests: mpsc::Sender<TsoRequest>,
    replies: Streaming<TsoResponse>,
}

impl Oracle {
    /// The task ends with the last clone.
    pub(crate) fn spawn(members: Arc<Members>) -> Self {
        let (queue, mut waiting) = mpsc::channel::<Waiter>(MAX_WAITING);
        let clock = Arc::new(Clock::new());
        let heard = clock.clone();
        tokio::spawn(async move {
            let (mut stream, mut batch) = (None, Vec::new());
            while waiting.recv_many(&mut batch, MAX_WAITING).await > 0 {
                let issued = issue(&members, &mut stream).await;
                issued.iter().for_each(|issued| heard.heard(issued.0.physical(), Instant::now()));
                batch.drain(..).for_each(|waiter| drop(waiter.send(issued.clone())));
            }
        });
        Self { queue, clock }
    }

    pub(crate) async fn timestamp(&self) -> Result<IssuedTs> {
        let stopped = || Error::Unavailable("the PD client has stopped".into());
        let (waiter, issued) = oneshot::channel();
        self.queue.send(waiter).await.map_err(|_| stopped())?;
        issued.await.map_err(|_| stopped())?
    }
}

/// One timestamp serves a whole batch: readers, unlike writers, need no unique one.
async fn issue(members: &Members, stream: &mut Option<Stream>) -> Result<IssuedTs> {
    let mut retry = members.retry();
    loop {
        match round_trip(members, stream.take()).await {
            Ok((issued, healthy)) => {
                *stream = Some(healthy);
                return Ok(issued);
            }
            Err(error) => members.recover(&mut retry, error).await?,
        }
    }
}

async fn round_trip(members: &Members, stream: Option<Stream>) -> Result<(IssuedTs, Stream)> {
    let request = TsoRequest { header: members.header(), count: 1 };
    let mut stream = match stream {
        Some(stream) => {
            // A closed stream shows in the reply.
            let _ = stream.requests.send(request).await;
            stream
        }
        None => {
            // PD sends its headers with its first reply, so the request must be queued before the call.
            let (requests, queued) = mpsc::channel(1);
            let _ = requests.send(request).await;
            let mut leader = members.leader();
            let replies = answer(&leader.url, leader.client.tso(ReceiverStream::new(queued))).await?;
            Stream { url: leader.url, requests, replies: replies.into_inner() }
        }
    };
    let silent = || Error::Unavailable("PD sent no timestamp".into());
    let reply = answer(&stream.url, stream.replies.message()).await?.ok_or_else(silent)?;
    check(reply.header.as_ref())?;
    let timestamp = reply.timestamp.filter(|ts| ts.physical > 0 && ts.logical >= 0).ok_or_else(silent)?;
    let issued = Timestamp::compose(timestamp.physical.unsigned_abs(), timestamp.logical.unsigned_abs());
    Ok((IssuedTs(issued), stream))
}
