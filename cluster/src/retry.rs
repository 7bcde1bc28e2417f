//! The one retry policy: pauses that double, within a fixed budget.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Longer than an election in TiKV, which starts 10 to 20 s after a leader is lost.
const BUDGET: Duration = Duration::from_secs(30);

pub(crate) struct Retry {
    give_up_at: Instant,
    pause: Duration,
}

impl Retry {
    pub(crate) fn new() -> Self {
        Self::within(BUDGET)
    }

    pub(crate) fn within(budget: Duration) -> Self {
        Self { give_up_at: Instant::now() + budget, pause: FIRST_PAUSE }
    }

    /// Goes on at once after an attempt that cleared something out of the way, within the same budget.
    pub(crate) fn progressed(&self, error: Error) -> Result<()> {
        if Instant::now() > self.give_up_at { Err(error) } else { Ok(()) }
    }

    /// Pauses before the next attempt, or hands `error` back if it is final or the budget is spent.
    pub(crate) async fn after(&mut self, error: Error) -> Result<()> {
        if !matches!(error, Error::Unavailable(_)) || Instant::now() + self.pause > self.give_up_at {
            return Err(error);
        }
        sleep(self.pause).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        Ok(())
    }
}
