//! PD's time, as this host can tell it between two timestamps.
//!
//! Ages of timestamps are taken on PD's clock, so that a skew between the hosts does not show as lag. Each
//! timestamp proves that PD's clock had reached it when the reply came. The estimate is the best such proof
//! of the last minute or two, carried forward on the monotonic clock. It trails by the quickest reply.

use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

/// A proof is kept for one or two of these, so that the estimate follows a clock that is set back.
const GENERATION: Duration = Duration::from_secs(60);

/// A reading of PD's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PdTime {
    /// The time since 1970.
    pub now: Duration,
    /// How long ago PD last gave a timestamp.
    pub silence: Duration,
}

pub(crate) struct Clock(Mutex<Proofs>);

struct Proofs {
    /// The best of this generation, and of the one before.
    best: [Proof; 2],
    /// There is none while `best` is only this host's clock.
    generation_began: Option<Instant>,
    heard_at: Instant,
}

#[derive(Clone, Copy)]
struct Proof {
    physical: Duration,
    at: Instant,
}

impl Proof {
    fn carried_to(self, now: Instant) -> Duration {
        self.physical + now.saturating_duration_since(self.at)
    }
}

impl Clock {
    pub(crate) fn new() -> Self {
        let guess =
            Proof { physical: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), at: Instant::now() };
        Self(Mutex::new(Proofs { best: [guess; 2], generation_began: None, heard_at: guess.at }))
    }

    /// Takes the physical part of a timestamp that arrived `at`.
    pub(crate) fn heard(&self, physical: Duration, at: Instant) {
        let (proof, mut proofs) = (Proof { physical, at }, self.0.lock());
        let [best, older] = proofs.best;
        (proofs.best, proofs.generation_began) = match proofs.generation_began {
            None => ([proof; 2], Some(at)),
            Some(began) if at >= began + GENERATION => ([proof, best], Some(at)),
            began if physical > best.carried_to(at) => ([proof, older], began),
            began => ([best, older], began),
        };
        proofs.heard_at = at;
    }

    pub(crate) fn read(&self, now: Instant) -> PdTime {
        let Proofs { best: [newer, older], heard_at, .. } = *self.0.lock();
        PdTime {
            now: newer.carried_to(now).max(older.carried_to(now)),
            silence: now.saturating_duration_since(heard_at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quickest_reply_counts_until_two_generations_have_passed() {
        let (clock, start, seconds) = (Clock::new(), Instant::now(), Duration::from_secs);
        let hear = |physical, at| clock.heard(seconds(physical), start + seconds(at));
        let read = |at| {
            let time = clock.read(start + seconds(at));
            (time.now.as_secs(), time.silence.as_secs())
        };
        hear(998, 0);
        hear(1001, 1);
        hear(1002, 5);
        assert_eq!(read(10), (1010, 5));
        // PD's clock is set back by 500 s.
        hear(560, 60);
        assert_eq!(read(60), (1060, 0));
        hear(620, 120);
        assert_eq!(read(1000), (1500, 880));
    }
}
