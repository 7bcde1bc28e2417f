//! Reads of the past: at a timestamp that the user names, or at the best one in a range.
//!
//! A user's number reaches TiKV only once it is known to lie between the GC safe point and a timestamp that
//! PD has issued.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use tideline_cluster::IssuedTs;
use tideline_columnar::{HandleRange, TableId};
use tideline_safets::Timestamp;

use super::snapshot::{NO_SCHEMA, by};
use super::{Replica, Snapshot};
use crate::machine::Read;
use crate::{Catalog, ReadError};

/// PD moves its clock on only every 50 ms, so `NOW(3)` is often ahead of it. This much is waited out.
const CLOCK_GRACE: Duration = Duration::from_millis(200);
const CLOCK_POLL: Duration = Duration::from_millis(10);

/// A timestamp that may be sent to TiKV, and the schema at it.
type Moment = (IssuedTs, Arc<Catalog>);

/// Some rows of a physical table.
pub type Part = (TableId, HandleRange);

impl Replica {
    /// About the timestamp that PD would issue now. It asks nobody.
    pub fn now(&self) -> Timestamp {
        Timestamp::at(self.kv.pd().time().now)
    }

    /// Starts a read at `read_ts`, with the schema of that time. One outside the window is refused.
    pub async fn snapshot_at(
        &self,
        read_ts: Timestamp,
        owner: impl Into<Arc<str>>,
        deadline: Instant,
    ) -> Result<Snapshot, ReadError> {
        let moment = match self.schemas.known(read_ts).filter(|_| read_ts >= self.gc.horizon()) {
            Some(moment) => moment,
            None => self.moment(read_ts, self.timestamp_reaching(read_ts, deadline).await?, deadline).await?,
        };
        Ok(self.snapshot_of(moment, owner.into(), deadline))
    }

    /// Starts a read of `parts` at the highest timestamp in `range` that costs nothing: their safe-ts. If that
    /// is below the range, one round raises it first. Without `parts`, all regions count and none is asked.
    pub async fn snapshot_within(
        &self,
        range: RangeInclusive<Timestamp>,
        parts: Option<Vec<Part>>,
        owner: impl Into<Arc<str>>,
        deadline: Instant,
    ) -> Result<Snapshot, ReadError> {
        let parts: Option<Arc<[Part]>> = parts.map(Into::into);
        if let Some(moment) = self.free_moment(&range, parts.clone(), deadline).await? {
            return Ok(self.snapshot_of(moment, owner.into(), deadline));
        }
        let now = self.timestamp_reaching(*range.start(), deadline).await?;
        let newest = self.moment(now.get().clamp(*range.start(), *range.end()), now, deadline).await?;
        let began = Instant::now();
        if let Some(parts) = &parts {
            self.raise_safe_ts(parts, newest.0.at_most(*range.start()), newest.0, deadline).await?;
        }
        // If the wait was in vain, the gate will say why.
        let moment = self.free_moment(&range, parts, deadline).await?.unwrap_or(newest);
        let snapshot = self.snapshot_of(moment, owner.into(), deadline);
        snapshot.waited(began);
        Ok(snapshot)
    }

    /// The highest timestamp in `range` that needs neither a round nor PD.
    async fn free_moment(
        &self,
        range: &RangeInclusive<Timestamp>,
        parts: Option<Arc<[Part]>>,
        deadline: Instant,
    ) -> Result<Option<Moment>, ReadError> {
        let Some(shared) = &self.shared else { return Ok(None) };
        let window = shared.mailbox.ask(move |machine| machine.window(parts.as_deref())).await?;
        let lowest = window.oldest.max(*range.start());
        let highest = window.safe_ts.unwrap_or(Timestamp::MAX).min(*range.end());
        if let Some(moment) = self.schemas.known_within(lowest, highest) {
            return Ok(Some(moment));
        }
        // A safe-ts is never above what PD has issued, to us or to a leader.
        let Some(safe_ts) = window.safe_ts.filter(|_| lowest <= highest) else { return Ok(None) };
        let read_ts = IssuedTs::vouch_for(safe_ts).at_most(highest);
        let unchanged = tokio::time::timeout_at(deadline.into(), self.schemas.unchanged_at(read_ts)).await;
        Ok(unchanged.ok().flatten().map(|catalog| (read_ts, catalog)))
    }

    /// Starts rounds at `wanted`, and waits only until `enough` is safe: a lock between them is no obstacle.
    async fn raise_safe_ts(
        &self,
        parts: &Arc<[Part]>,
        enough: IssuedTs,
        wanted: IssuedTs,
        deadline: Instant,
    ) -> Result<(), ReadError> {
        let Some(shared) = &self.shared else { return Ok(()) };
        let (asked, patience) = (parts.clone(), deadline.saturating_duration_since(Instant::now()));
        let oldest = shared.mailbox.ask(move |machine| {
            machine.hasten(&asked, wanted, patience);
            machine.window(Some(&asked)).oldest
        });
        let read_ts = enough.max(wanted.at_most(oldest.await?));
        let wait = |(table, handles): Part| {
            shared.mailbox.read(Read { table, handles, read_ts, deadline: Duration::ZERO }, deadline)
        };
        join_all(parts.iter().cloned().map(wait)).await;
        Ok(())
    }

    /// A fresh timestamp, which is at or above `wanted` unless that is well in the future.
    async fn timestamp_reaching(&self, wanted: Timestamp, deadline: Instant) -> Result<IssuedTs, ReadError> {
        loop {
            let now = self.timestamp(deadline).await?;
            if now.get() >= wanted || now.get() < wanted.before(CLOCK_GRACE) {
                return Ok(now);
            }
            tokio::time::sleep(CLOCK_POLL).await;
        }
    }

    /// Checks `read_ts` against the window, which ends `now`, and finds its schema.
    async fn moment(
        &self,
        read_ts: Timestamp,
        now: IssuedTs,
        deadline: Instant,
    ) -> Result<Moment, ReadError> {
        if read_ts == now.get() {
            return Ok((now, by(deadline, NO_SCHEMA, self.schemas.at(now)).await?));
        }
        let horizon = self.gc.horizon();
        if let Some(moment) = self.schemas.known(read_ts).filter(|_| read_ts >= horizon) {
            return Ok(moment);
        }
        let safe_point = by(deadline, "PD gave no GC safe point", self.kv.pd().gc_safe_point()).await?;
        if !(safe_point.max(Timestamp(1))..=now.get()).contains(&read_ts) {
            // A gap in the schema's history ends the window for a read in it.
            let from = if read_ts < safe_point { horizon.max(read_ts) } else { horizon };
            let oldest = self.schemas.recorded_from(from).map_or(safe_point, |known| known.min(safe_point));
            return Err(ReadError::OutsideWindow {
                read_ts,
                oldest: oldest.max(Timestamp(1)),
                now: now.get(),
            });
        }
        let read_ts = now.at_most(read_ts);
        Ok((read_ts, by(deadline, NO_SCHEMA, self.schemas.at_past(read_ts)).await?))
    }
}
