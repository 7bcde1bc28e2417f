//! The order in which runs keep versions: by handle, then newest first.
//!
//! Sorts and searches compare little else, and handles are short. So they are compared a word at a time, in
//! line, where a slice would call `memcmp`.

use std::cmp::{Ordering, Reverse};

use serde::{Deserialize, Serialize};
use tideline_safets::Timestamp;

/// What identifies a version, ordered as runs are.
pub(crate) type Key<'a> = (Handle<'a>, Reverse<Timestamp>);

/// A [`Key`] that owns its handle.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OwnedKey {
    pub handle: Vec<u8>,
    pub commit_ts: Timestamp,
}

impl OwnedKey {
    pub fn key(&self) -> Key<'_> {
        (Handle(&self.handle), Reverse(self.commit_ts))
    }
}

/// A row's handle, ordered as its bytes are.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct Handle<'a>(pub &'a [u8]);

impl Ord for Handle<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let (mut left, mut right) = (self.0, other.0);
        while let Some(((ours, our_rest), (theirs, their_rest))) =
            left.split_first_chunk().zip(right.split_first_chunk())
        {
            if ours != theirs {
                return u64::from_be_bytes(*ours).cmp(&u64::from_be_bytes(*theirs));
            }
            (left, right) = (our_rest, their_rest);
        }
        left.iter().cmp(right)
    }
}

impl PartialOrd for Handle<'_> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Handle<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn handles_are_ordered_as_their_bytes() {
        for seed in 0..2000 {
            let mut rng = StdRng::seed_from_u64(seed);
            let mut handle = || {
                let len = rng.random_range(0..=26);
                Vec::from_iter((0..len).map(|_| if rng.random_ratio(1, 16) { rng.random() } else { 0 }))
            };
            let (left, right) = (handle(), handle());
            assert_eq!(Handle(&left).cmp(&Handle(&right)), left.cmp(&right), "seed {seed}");
        }
    }
}
