//! Safe-ts on demand: what a peer asks its leader, and when it asks again.
//!
//! A reader *wants* a timestamp. The peer sends ReadIndex with it and the region's range; the leader then
//! keeps later commits above it. Once the index in the reply is applied over the same range, the timestamp is
//! confirmed, and only open locks stand in the way. One round is out at a time, for the highest timestamp
//! wanted when it began, so readers share rounds.
//!
//! A leader does not announce a commit until its next append or heartbeat. A ReadIndex reply counts as that
//! notice, so a peer left holding uncommitted entries asks for one.

use std::time::Duration;

use tideline_cluster::IssuedTs;
use tideline_codec::read_index::{self, Reply};
use tideline_proto::kvrpcpb::KeyRange;
use tideline_proto::raft_cmdpb::ReadIndexRequest;
use tideline_safets::LogIndex;

use super::Effect;
use super::pace::Pace;
use super::peer::{Extra, Peer};

/// There is no error reply to a ReadIndex: silence is all that a lost one gives.
const RESEND: Pace = Pace::new(Duration::from_millis(20), Duration::from_millis(500));
/// A lock in the leader's memory lasts for one write.
const AFTER_MEMORY_LOCK: Duration = Duration::from_millis(1);
/// Under steady writes the next append brings the commit before this is over.
const NOTICE: Pace = Pace::new(Duration::from_millis(4), Duration::from_secs(2));
const NOTICE_FOR_A_READER: Pace = Pace::new(Duration::from_millis(1), Duration::from_millis(100));

pub(super) struct Rounds {
    /// The highest timestamp wanted, and the last deadline among its readers.
    wanted: Option<(IssuedTs, Duration)>,
    round: Option<Round>,
    /// Paces the asking for a commit notice. It starts afresh when the commit moves, or a reader comes.
    notice: (LogIndex, bool, Pace),
}

struct Round {
    id: read_index::Id,
    read_ts: IssuedTs,
    version: u64,
    step: Step,
    resend: Pace,
    attempts: usize,
}

enum Step {
    Asked,
    MetMemoryLock { retry_at: Duration },
    Answered(LogIndex),
}

/// Makes ReadIndex ids that no other request has, not even one from before a restart, and counts requests.
pub(super) struct Ids {
    nonce: u64,
    count: u64,
    pub(super) rounds_sent: u64,
    pub(super) notices_sent: u64,
}

impl Ids {
    pub(super) fn new(nonce: u64) -> Self {
        Self { nonce, count: 0, rounds_sent: 0, notices_sent: 0 }
    }

    fn next(&mut self) -> read_index::Id {
        self.count += 1;
        (u128::from(self.nonce) << 64 | u128::from(self.count)).to_be_bytes()
    }
}

impl Default for Rounds {
    fn default() -> Self {
        Self { wanted: None, round: None, notice: (LogIndex::default(), false, NOTICE) }
    }
}

impl Rounds {
    pub(super) fn want(&mut self, read_ts: IssuedTs, deadline: Duration) {
        let (highest, last) = self.wanted.unwrap_or((read_ts, deadline));
        self.wanted = Some((highest.max(read_ts), last.max(deadline)));
    }

    /// The highest timestamp that a reader waits for.
    pub(super) fn wanted(&self) -> Option<tideline_safets::Timestamp> {
        self.wanted.map(|(read_ts, _)| read_ts.get())
    }

    /// Takes a reply. One for a commit notice or a given-up round has done its work by being stepped.
    pub(super) fn answered(&mut self, index: LogIndex, context: &[u8], now: Duration) -> Result<(), String> {
        let is_for = |round: &&mut Round| matches!(round.step, Step::Asked) && context.starts_with(&round.id);
        let Some(round) = self.round.as_mut().filter(is_for) else { return Ok(()) };
        round.step = match Reply::parse(context).map_err(|error| error.to_string())?.locked {
            // It is only the first lock found, so it bounds nothing. Later ones lie above our timestamp.
            Some(_) => Step::MetMemoryLock { retry_at: now + AFTER_MEMORY_LOCK },
            None => Step::Answered(index),
        };
        Ok(())
    }

    /// The index that a round waits to see applied.
    pub(super) fn awaited_index(&self) -> Option<LogIndex> {
        match self.round.as_ref()?.step {
            Step::Answered(index) => Some(index),
            Step::Asked | Step::MetMemoryLock { .. } => None,
        }
    }
}

impl Peer {
    /// Raises safe-ts as far as it can go now, and asks for what would raise it further. Returns when to
    /// look again, if no message comes first. Every applied row must already be in the columnar store.
    pub(super) fn pursue(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        effects: &mut Vec<Effect>,
    ) -> Option<Duration> {
        self.settle_round();
        let state = &mut self.state;
        if !state.is_halted() {
            state.progress.advance(state.applied, state.transactions.bounds());
        }
        let safe_ts = state.progress.safe_ts();
        self.rounds.wanted.take_if(|(read_ts, deadline)| read_ts.get() <= safe_ts || *deadline < now);
        let alarms = match self.rounds.wanted {
            Some((read_ts, _)) => {
                [self.run_round(read_ts, now, ids, effects), self.clear_locks(read_ts, now, effects)]
            }
            None => {
                self.rounds.round = None;
                [None, None]
            }
        };
        alarms.into_iter().chain([self.ask_for_notice(now, ids, effects)]).flatten().min()
    }

    /// A round is void if the range has changed since it began: the leader checked other keys.
    fn settle_round(&mut self) {
        let state = &mut self.state;
        self.rounds.round.take_if(|round| round.version != state.epoch().version || state.is_frozen());
        if self.rounds.awaited_index().is_some_and(|index| index <= state.applied && !state.is_halted())
            && let Some(round) = self.rounds.round.take()
        {
            state.progress.confirm(round.read_ts.get());
        }
    }

    fn run_round(
        &mut self,
        wanted: IssuedTs,
        now: Duration,
        ids: &mut Ids,
        effects: &mut Vec<Effect>,
    ) -> Option<Duration> {
        let committed = self.committed();
        let (send, wake) = match &mut self.rounds.round {
            None if wanted.get() <= self.state.progress.confirmed_ts() || self.state.is_frozen() => {
                return None;
            }
            None => {
                let (id, version) = (ids.next(), self.state.epoch().version);
                let round =
                    Round { id, read_ts: wanted, version, step: Step::Asked, resend: RESEND, attempts: 0 };
                self.rounds.round.insert(round).resend.is_due(now);
                (true, self.leader().is_none())
            }
            Some(round) => match round.step {
                Step::Asked => {
                    // The same id again, so that a slow reply to the first attempt still counts.
                    let is_late = round.resend.take(now);
                    round.attempts += usize::from(is_late);
                    (is_late, is_late)
                }
                Step::MetMemoryLock { retry_at } if now < retry_at => return Some(retry_at),
                Step::MetMemoryLock { .. } => {
                    (round.id, round.step, round.resend) = (ids.next(), Step::Asked, RESEND);
                    round.resend.is_due(now);
                    (true, false)
                }
                // A leader that lost an append to us sends it again only after its next heartbeat.
                Step::Answered(index) => (false, round.resend.take(now) && committed < index),
            },
        };
        let round = self.rounds.round.as_ref()?;
        if wake {
            effects.extend(self.to_voters(Extra::WakeUp).into_iter().map(Effect::send));
        }
        if send {
            let (start_key, end_key) =
                (self.state.region.start_key.clone(), self.state.region.end_key.clone());
            let read = ReadIndexRequest {
                start_ts: round.read_ts.get().0,
                key_ranges: vec![KeyRange { start_key, end_key }],
            };
            let request = read_index::Request { id: round.id, read: Some(read) };
            // A follower passes the request on, so any voter will do while the leader is in doubt.
            let voters = self.voters();
            let any_voter = voters.get(round.attempts % voters.len().max(1)).copied();
            let to = self.leader().filter(|_| round.attempts % 2 == 0).or(any_voter);
            ids.rounds_sent += u64::from(to.is_some());
            effects.extend(to.map(|to| Effect::send(self.read_index(to, &request))));
        }
        round.resend.due()
    }

    fn clear_locks(
        &mut self,
        read_ts: IssuedTs,
        now: Duration,
        effects: &mut Vec<Effect>,
    ) -> Option<Duration> {
        let confirmed_ts = self.state.progress.confirmed_ts().min(read_ts.get());
        if confirmed_ts <= self.state.progress.safe_ts() {
            return None;
        }
        let (overdue, next) = self.state.transactions.overdue(confirmed_ts, now);
        let region = self.state.id();
        effects.extend(overdue.into_iter().map(|blocker| Effect::Resolve { region, blocker, read_ts }));
        next
    }

    fn ask_for_notice(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        effects: &mut Vec<Effect>,
    ) -> Option<Duration> {
        let (committed, has_reader) = (self.committed(), self.rounds.wanted.is_some());
        // A frozen region runs no round, so nothing else would bring the entry that frees it.
        let needs_news = self.holds_uncommitted() || has_reader && self.state.is_frozen();
        if !needs_news {
            self.rounds.notice.2.reset();
            return None;
        }
        if (self.rounds.notice.0, self.rounds.notice.1) != (committed, has_reader) {
            self.rounds.notice =
                (committed, has_reader, if has_reader { NOTICE_FOR_A_READER } else { NOTICE });
        }
        if self.rounds.notice.2.take(now) {
            let messages = match self.leader() {
                Some(leader) => {
                    ids.notices_sent += 1;
                    vec![self.read_index(leader, &read_index::Request { id: ids.next(), read: None })]
                }
                // After a restart: the leader may have gone to sleep, sure that we know the commit.
                None => self.to_voters(Extra::WakeUp),
            };
            effects.extend(messages.into_iter().map(Effect::send));
        }
        self.rounds.notice.2.due()
    }
}
