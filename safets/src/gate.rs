//! The one gate: a read may go ahead only if regions tile its key range without a gap, and
//! `oldest ≤ read_ts ≤ safe-ts` holds for each of them.

use crate::{ReadProgress, RegionId, Timestamp};

/// What the gate needs to know of a region. Keys are encoded, and an empty end is unbounded.
#[derive(Clone, Copy, Debug)]
pub struct Cover<'a> {
    /// The region.
    pub region: RegionId,
    /// Its first key.
    pub start: &'a [u8],
    /// The key after its last.
    pub end: &'a [u8],
    /// Its readable window.
    pub progress: &'a ReadProgress,
}

/// One reason why a read may not go ahead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// No region holds the keys from here on. One may yet arrive.
    Gap {
        /// The first key that no region holds.
        start: Vec<u8>,
    },
    /// The region's safe-ts is below `read_ts`. It can rise.
    Behind {
        /// The region.
        region: RegionId,
    },
    /// The region has dropped versions that the read needs. This is final.
    Collected {
        /// The region.
        region: RegionId,
        /// Its lowest readable timestamp.
        oldest: Timestamp,
    },
}

/// Checks a read of `start..end`, given the regions that overlap it, in key order. The replica has
/// given up history below `horizon`.
pub fn check<'a>(
    start: &'a [u8],
    end: &[u8],
    read_ts: Timestamp,
    horizon: Timestamp,
    regions: impl IntoIterator<Item = Cover<'a>>,
) -> Result<(), Vec<Obstacle>> {
    let mut obstacles = Vec::new();
    let mut uncovered = Some(start).filter(|start| *start < end);
    for cover in regions {
        let Some(next) = uncovered else { break };
        if cover.start > next {
            obstacles.push(Obstacle::Gap { start: next.to_vec() });
        }
        let oldest = cover.progress.oldest().max(horizon);
        if read_ts < oldest {
            obstacles.push(Obstacle::Collected { region: cover.region, oldest });
        } else if read_ts > cover.progress.safe_ts() {
            obstacles.push(Obstacle::Behind { region: cover.region });
        }
        uncovered = Some(cover.end).filter(|next| !next.is_empty() && *next < end);
    }
    obstacles.extend(uncovered.map(|next| Obstacle::Gap { start: next.to_vec() }));
    if obstacles.is_empty() { Ok(()) } else { Err(obstacles) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{LockBounds, LogIndex};

    fn check_b_to_y(read_ts: u64, ranges: &[(&str, &str)]) -> Result<(), Vec<Obstacle>> {
        let mut progress = ReadProgress::after_snapshot(LogIndex(5), Timestamp(10));
        progress.confirm(Timestamp(20));
        progress.advance(LogIndex(5), &LockBounds::default());
        let covers = ranges.iter().zip(1..).map(|((start, end), id)| Cover {
            region: RegionId(id),
            start: start.as_bytes(),
            end: end.as_bytes(),
            progress: &progress,
        });
        check(b"b", b"y", Timestamp(read_ts), Timestamp(5), covers)
    }

    #[test]
    fn both_ends_of_the_window_are_readable_and_nothing_beyond() {
        let region = RegionId(1);
        assert_eq!(check_b_to_y(10, &[("", "")]), Ok(()));
        assert_eq!(check_b_to_y(20, &[("b", "m"), ("m", "y")]), Ok(()));
        assert_eq!(check_b_to_y(21, &[("a", "z")]), Err(vec![Obstacle::Behind { region }]));
        let collected = Obstacle::Collected { region, oldest: Timestamp(10) };
        assert_eq!(check_b_to_y(9, &[("a", "z")]), Err(vec![collected]));
    }

    #[test]
    fn every_gap_is_found() {
        let gap = |start: &str| Obstacle::Gap { start: start.into() };
        assert_eq!(check_b_to_y(15, &[]), Err(vec![gap("b")]));
        assert_eq!(check_b_to_y(15, &[("c", "f"), ("g", "x")]), Err(vec![gap("b"), gap("f"), gap("x")]));
    }
}
