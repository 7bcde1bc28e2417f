//! Says in one sentence what holds a region, or the whole replica, back. No sentence holds a row's key.

use std::fmt;
use std::time::Duration;

use super::{LockStatus, State, Status};
use crate::machine::{Lag, Pause, SeenRegion};

/// A lag below this is not worth a word.
const NOTABLE: Duration = Duration::from_secs(1);
/// CheckLeader names even a hibernating region every 20 s, so this is two rounds missed.
const SUSPICIOUS_SILENCE: Duration = Duration::from_secs(45);
/// PD is asked every second, and elects a new leader within a few.
const SUSPICIOUS_PD_SILENCE: Duration = Duration::from_secs(5);
/// A transaction that is older explains a safe-ts that is older than usual.
const LONG_TRANSACTION: Duration = Duration::from_secs(45);

/// Shows a duration with two or three digits: `4.2 ms`, `17 s`, `3 min`.
#[derive(Clone, Copy, Debug)]
pub struct Brief(pub Duration);

impl fmt::Display for Brief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (value, unit) = match self.0.as_secs_f64() {
            seconds @ ..0.9995 => (seconds * 1e3, "ms"),
            seconds @ ..120.0 => (seconds, "s"),
            seconds @ ..7200.0 => (seconds / 60.0, "min"),
            seconds => (seconds / 3600.0, "h"),
        };
        write!(f, "{value:.*} {unit}", usize::from(value < 9.95))
    }
}

/// A long backlog keeps messages from being read, which is not the leader's silence.
fn is_unheard(region: &SeenRegion) -> bool {
    region.silence >= SUSPICIOUS_SILENCE && region.waits.apply.is_none()
}

/// The lag of a region. Of one that hears nothing, all that is known is that it may lack that much.
pub(super) fn lag_of(region: &SeenRegion) -> Option<Lag> {
    let unheard = Lag { replication: region.silence, ..Lag::default() };
    Lag::worst(region.lag.into_iter().chain(is_unheard(region).then_some(unheard)))
}

/// The state of a region that has no fault, and the reason for it.
pub(super) fn judge(region: &SeenRegion, locks: &[LockStatus]) -> (State, Option<String>) {
    let id = region.id;
    let leader =
        || region.leader_store.map_or("any leader".into(), |store| format!("its leader on store {store}"));
    if is_unheard(region) {
        let (leader, silence) = (leader(), Brief(region.silence));
        return (State::Silent, Some(format!("region {id} has heard nothing from {leader} for {silence}")));
    }
    let notable = |wait: Option<Duration>| wait.filter(|wait| *wait >= NOTABLE).map(Brief);
    let blocker = locks.iter().rev().max_by_key(|lock| lock.blocks_for);
    let obstacle = if let Some(pause) = region.pause.filter(|_| region.has_reader) {
        Some(match pause {
            Pause::Flashback => format!("region {id} is in a flashback"),
            Pause::Merge => format!("region {id} is being merged"),
            Pause::Schema => format!("region {id} holds rows whose schema could not be read yet"),
        })
    } else if let Some(wait) = notable(region.waits.apply) {
        let entries = counted(region.committed.0.saturating_sub(region.applied.0), "entry", "entries");
        Some(format!("region {id} has {entries} to apply, of which the first came {wait} ago"))
    } else if let Some(wait) = notable(region.waits.leader) {
        Some(format!("region {id} has waited {wait} for {}", leader()))
    } else {
        blocker.and_then(|lock| {
            let (start_ts, wait) = (lock.start_ts, notable(lock.blocks_for)?);
            let locks = counted(lock.locks as u64, "lock", "locks");
            Some(format!("transaction {start_ts} has blocked region {id} for {wait}, with {locks}"))
        })
    };
    match obstacle {
        Some(obstacle) if region.has_reader => {
            (State::Blocked, Some(format!("{obstacle}, and reads are waiting")))
        }
        Some(obstacle) => (State::Blocked, Some(obstacle)),
        None => remark(region, locks),
    }
}

/// What there is to say of a region that nothing blocks.
fn remark(region: &SeenRegion, locks: &[LockStatus]) -> (State, Option<String>) {
    let id = region.id;
    if let Some(lag) = region.lag.filter(|lag| lag.total() >= NOTABLE) {
        let most =
            lag.parts().into_iter().max_by_key(|(_, part)| *part).unwrap_or_default().0.replace('_', " ");
        return (
            State::Lagging,
            Some(format!("region {id} lagged by {}, mostly in {most}", Brief(lag.total()))),
        );
    }
    let remark = locks.first().filter(|lock| lock.age >= LONG_TRANSACTION).map(|lock| {
        let (start_ts, age) = (lock.start_ts, Brief(lock.age));
        format!(
            "transaction {start_ts}, open for {age}, holds back safe-ts in region {id} until a read pushes it"
        )
    });
    (State::Fresh, remark)
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

impl Status {
    /// The state of the whole replica, and one sentence on what blocks it now.
    pub fn headline(&self) -> (State, String) {
        if let Some(stall) = &self.stall {
            return (State::Blocked, format!("All tables are held back: {stall}."));
        }
        if self.pd_silence >= SUSPICIOUS_PD_SILENCE {
            let silence = Brief(self.pd_silence);
            return (
                State::Silent,
                format!("PD has not answered for {silence}, so only stale reads are served."),
            );
        }
        if self.is_replaying {
            return (State::Copying, "The replica is replaying its log after a start.".into());
        }
        let Some(worst) = self.tables.iter().rev().max_by_key(|table| table.freshness.urgency()) else {
            return (State::Fresh, "No table is replicated.".into());
        };
        let (state, name) = (worst.freshness.state, worst.table.qualified_name());
        let alike = self.tables.iter().filter(|table| table.freshness.state == state).count() as u64 - 1;
        let others = if alike == 0 {
            String::new()
        } else {
            format!(" and {}", counted(alike, "more table", "more tables"))
        };
        let is = if alike == 0 { "is" } else { "are" };
        let sentence = match (state, &worst.freshness.reason) {
            (State::Copying, _) => format!("{name}{others} {is} being copied: {}.", self.copy_in_words()),
            (_, None) => "Nothing is blocking: every table can be read fresh.".into(),
            (State::Fresh | State::Lagging, Some(reason)) => {
                format!("Nothing is blocking now; in {name}, {reason}.")
            }
            (State::Blocked, Some(reason))
                if worst.freshness.error.is_some() && self.usage.copy_limit.is_paused =>
            {
                format!("{name}{others} {is} held back while the copy is paused: {reason}.")
            }
            (State::Blocked, Some(reason)) => format!("{name}{others} {is} held back: {reason}."),
            (State::Silent, Some(reason)) => format!("{name}{others} may be missing commits: {reason}."),
            (State::Stopped, Some(reason)) => format!("{name}{others} {is} not served: {reason}."),
        };
        (state, sentence)
    }

    fn copy_in_words(&self) -> String {
        let (here, missing) = (self.copy.regions, self.copy.missing_regions);
        match self.copy.estimate {
            _ if self.usage.copy_limit.is_paused => {
                format!("the copy is paused at {here} of {} regions", here + missing)
            }
            _ if missing == 0 => "PD does not list the missing regions yet".into(),
            Some(rest) => {
                format!("{here} of {} regions are here, with about {} to go", here + missing, Brief(rest))
            }
            None => format!("{here} of {} regions are here", here + missing),
        }
    }
}
