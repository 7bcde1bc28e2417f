//! Results that have started and are not yet claimed. Each pins a snapshot, so they are few and short-lived.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Token;
use super::encode::Messages;
use crate::{Error, ErrorKind};

/// The most unclaimed results. At the limit the oldest is dropped, so that a write that has run is never
/// reported as failed for want of a ticket.
const MAX_TICKETS: usize = 1024;
/// How long a result waits for its `DoGet`.
const TICKET_LIFE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Tickets(Mutex<HashMap<Token, (Instant, Messages)>>);

impl Tickets {
    pub(super) fn issue(&self, messages: Messages) -> Token {
        let mut tickets = self.0.lock();
        if tickets.len() >= MAX_TICKETS
            && let Some((&oldest, _)) = tickets.iter().min_by_key(|(_, (issued, _))| *issued)
        {
            tickets.remove(&oldest);
        }
        let token = Token::random();
        tickets.insert(token, (Instant::now(), messages));
        token
    }

    /// Hands out a result, once.
    pub(super) fn claim(&self, handle: &[u8]) -> Result<Messages, Error> {
        match Token::parse(handle).and_then(|token| self.0.lock().remove(&token)) {
            Some((_, messages)) => Ok(messages),
            None => Err(Error::new(ErrorKind::NotFound, "the ticket was used already, or has expired")),
        }
    }

    pub(super) fn sweep(&self, now: Instant) {
        self.0.lock().retain(|_, (issued, _)| now < *issued + TICKET_LIFE);
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    #[test]
    fn tickets_are_single_use_bounded_and_expire() {
        let tickets = Tickets::default();
        let issue = || tickets.issue(futures::stream::empty().boxed()).to_string();
        let handle = issue();
        assert!(tickets.claim(handle.as_bytes()).is_ok());
        assert!(tickets.claim(handle.as_bytes()).is_err());
        let handles: Vec<_> = (0..2 * MAX_TICKETS).map(|_| issue()).collect();
        assert_eq!(tickets.0.lock().len(), MAX_TICKETS);
        tickets.sweep(Instant::now() + TICKET_LIFE);
        assert!(handles.iter().all(|handle| tickets.claim(handle.as_bytes()).is_err()));
    }
}
