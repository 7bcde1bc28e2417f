//! Time, as the replica knows it. No I/O and no clock.
//!
//! ```text
//! oldest (GC) ≤ pinned (oldest reader) ≤ read_ts ≤ safe-ts ≤ now
//! ```
//!
//! A region's [`ReadProgress`] holds both ends of its readable window. [`LockBounds`] says how far open
//! transactions let the upper end rise, [`Pins`] says how far readers let the lower end rise, and
//! [`gate::check`] is the one test that every read passes.

pub mod gate;
mod locks;
mod pins;
mod progress;
mod quantities;

pub use locks::LockBounds;
pub use pins::{Pin, PinStatus, Pins};
pub use progress::ReadProgress;
pub use quantities::{LogIndex, RegionId, Timestamp};
