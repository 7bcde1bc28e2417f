//! Which failures mean "run the transaction again", and for how long we do so.

use std::time::{Duration, Instant};

use rand::Rng;
use tideline_query::{Error, ErrorKind};
use tikv_client::Error as ClientError;

use crate::{Result, unavailable};

const RETRY_BUDGET: Duration = Duration::from_secs(60);
/// This also ends a deadlock, where the row store does not detect one.
const LOCK_WAIT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Random, growing pauses between attempts, within a budget.
pub struct Retry {
    on: ErrorKind,
    give_up_at: Instant,
    pause: Duration,
}

impl Retry {
    pub fn new(on: ErrorKind) -> Self {
        Self { on, give_up_at: Instant::now() + RETRY_BUDGET, pause: FIRST_PAUSE }
    }

    pub(super) fn for_lock() -> Self {
        Self { give_up_at: Instant::now() + LOCK_WAIT, ..Self::new(ErrorKind::Conflict) }
    }

    /// Pauses before the next attempt, or hands `error` back if it is of another kind or the budget is spent.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        if error.kind != self.on || Instant::now() > self.give_up_at {
            return Err(error);
        }
        let pause = rand::rng().random_range(Duration::ZERO..self.pause);
        tokio::time::sleep(pause).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        Ok(())
    }
}

pub(super) fn conflict(cause: &str) -> Error {
    Error::new(ErrorKind::Conflict, format!("{cause}; run the transaction again"))
}

/// Gives [`ErrorKind::Conflict`] only where the store's answer shows that nothing was committed.
pub(super) fn classify(error: ClientError) -> Error {
    match innermost(&error) {
        _ if is_deadlock(&error) => conflict("deadlock with another transaction"),
        ClientError::KeyError(key) if !key.abort.is_empty() => conflict(&key.abort),
        ClientError::KeyError(_) => conflict("write conflict with another transaction"),
        ClientError::ResolveLockError(_) | ClientError::TxnNotFound(_) => {
            conflict("another transaction holds a lock on one of the rows")
        }
        ClientError::OnePcFailure => conflict("the store declined a one-phase commit"),
        ClientError::RegionError(region)
            if region.server_is_busy.is_some() || region.max_timestamp_not_synced.is_some() =>
        {
            conflict("a region is busy or has just moved")
        }
        other => unavailable(other),
    }
}

pub(super) fn is_deadlock(error: &ClientError) -> bool {
    matches!(innermost(error), ClientError::KeyError(key) if key.deadlock.is_some())
}

fn innermost(error: &ClientError) -> &ClientError {
    match error {
        ClientError::ExtractedErrors(errors) | ClientError::MultipleKeyErrors(errors) => {
            errors.first().map_or(error, innermost)
        }
        ClientError::PessimisticLockError { inner, .. } => innermost(inner),
        other => other,
    }
}
