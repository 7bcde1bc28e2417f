//! The numbers that TiKV sends as bare `u64`s, each with a type of its own.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

macro_rules! quantity {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

quantity! {
    /// A PD timestamp: milliseconds since 1970, then an 18-bit counter.
    Timestamp
}

quantity! {
    /// Names a region, which is one Raft group over one key range.
    RegionId
}

quantity! {
    /// A position in one region's Raft log.
    LogIndex
}

impl Timestamp {
    /// Below every timestamp that PD issues.
    pub const ZERO: Self = Self(0);
    /// Above every timestamp that PD issues.
    pub const MAX: Self = Self(u64::MAX);

    const LOGICAL_BITS: u32 = 18;

    /// Joins the two halves that PD sends.
    pub fn compose(physical_ms: u64, logical: u64) -> Self {
        Self((physical_ms << Self::LOGICAL_BITS) + logical)
    }

    /// The wall-clock part, as time since 1970.
    pub fn physical(self) -> Duration {
        Duration::from_millis(self.0 >> Self::LOGICAL_BITS)
    }

    /// The first timestamp of a millisecond since 1970, or the maximum.
    pub fn at(physical: Duration) -> Self {
        Self(u64::try_from(physical.as_millis() << Self::LOGICAL_BITS).unwrap_or(u64::MAX))
    }

    /// The timestamp that much earlier, or zero.
    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(Self::at(span).0))
    }

    /// The timestamp just below, or zero.
    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// The timestamp just above, or the maximum.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl LogIndex {
    /// The position after this one.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}
