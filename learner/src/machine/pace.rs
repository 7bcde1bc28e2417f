//! When to try something again: pauses that double up to a limit, on a clock that is passed in.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    first: Duration,
    longest: Duration,
    pause: Duration,
    due: Option<Duration>,
}

impl Pace {
    pub(super) const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, pause: first, due: None }
    }

    /// Whether the pause is over. The first pause starts when this is first asked.
    pub(super) fn is_due(&mut self, now: Duration) -> bool {
        now >= *self.due.get_or_insert(now + self.pause)
    }

    /// If the pause is over, starts a longer one and returns true.
    pub(super) fn take(&mut self, now: Duration) -> bool {
        let is_due = self.is_due(now);
        if is_due {
            self.postpone(now);
        }
        is_due
    }

    pub(super) fn due(&self) -> Option<Duration> {
        self.due
    }

    pub(super) fn postpone(&mut self, now: Duration) {
        self.pause = (self.pause * 2).min(self.longest);
        self.due = Some(now + self.pause);
    }

    /// Back to the start, with the first pause already over.
    pub(super) fn hurry(&mut self, now: Duration) {
        (self.pause, self.due) = (self.first, Some(now));
    }

    /// Back to the start.
    pub(super) fn reset(&mut self) {
        (self.pause, self.due) = (self.first, None);
    }
}
