//! A service safe point: it keeps the cluster's GC from passing one long read of the row store.
//!
//! It stops GC for the whole cluster, so its life is short and it is renewed. A replica that dies holds
//! nothing for long.

use std::time::{Duration, Instant};

use tideline_safets::Timestamp;
use tokio::sync::watch;

use crate::{IssuedTs, Pd, Result};

const TTL: Duration = Duration::from_secs(30);
const RENEWAL: Duration = Duration::from_secs(10);

/// Holds the cluster's GC until it is dropped.
pub struct GcHold {
    /// When PD will let it go, unless it is renewed. None if PD did not take it.
    lapses_at: watch::Receiver<Option<Instant>>,
}

impl GcHold {
    /// Whether PD has held GC ever since the hold was taken.
    pub fn is_unbroken(&self) -> bool {
        self.lapses_at.borrow().is_some_and(|at| Instant::now() < at)
    }
}

impl Pd {
    /// The timestamp below which the row store may lack something. It can be above [`Pd::gc_safe_point`]:
    /// TiDB raises its own hold, destroys the tables dropped before it, and only then moves the safe point.
    pub async fn collected_below(&self) -> Result<Timestamp> {
        // Removing a hold that does not exist is the one way to learn the lowest.
        let lowest_hold = self.set_service_safe_point("tideline", Timestamp::ZERO, Duration::ZERO);
        tokio::try_join!(self.gc_safe_point(), lowest_hold).map(|(safe_point, hold)| safe_point.max(hold))
    }

    /// Asks that versions at `read_ts` be kept. PD ignores a hold that comes too late.
    pub async fn hold_gc(&self, read_ts: IssuedTs) -> Result<GcHold> {
        // PD's ids make it unique among all replicas and their restarts.
        let (pd, service) = (self.clone(), format!("tideline-{}", self.allocate_id().await?));
        let (renewed, lapses_at) = watch::channel(pd.renew(&service, read_ts).await?);
        tokio::spawn(async move {
            while tokio::time::timeout(RENEWAL, renewed.closed()).await.is_err() {
                // After a failure the last renewal still counts.
                if let Ok(next) = pd.renew(&service, read_ts).await {
                    renewed.send_modify(|last| *last = last.filter(|at| Instant::now() < *at).and(next));
                }
            }
            if let Err(error) = pd.set_service_safe_point(&service, read_ts.get(), Duration::ZERO).await {
                tracing::warn!("the service safe point {service} is left to expire: {error}");
            }
        });
        Ok(GcHold { lapses_at })
    }

    async fn renew(&self, service: &str, read_ts: IssuedTs) -> Result<Option<Instant>> {
        // PD counts whole seconds.
        let lapses_at = Instant::now() + TTL - Duration::from_secs(1);
        let lowest = self.set_service_safe_point(service, read_ts.get(), TTL).await?;
        Ok((lowest <= read_ts.get()).then_some(lapses_at))
    }
}
