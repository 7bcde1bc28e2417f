//! A client of PD and TiKV, with the calls that a replica needs and the official client hides.
//!
//! [`Pd`] follows PD's leader and hands out timestamps, stores, regions and placement rules. [`Kv`] routes
//! snapshot reads to region leaders and gets past the locks that they meet. Every call retries what can
//! pass, for a bounded time, and then says what it last saw.

mod clock;
pub mod detach;
mod error;
mod hold;
mod kv;
mod locks;
mod pd;
mod retry;
mod routing;
pub mod rules;
mod security;
pub mod survey;
mod tso;

pub use clock::PdTime;
pub use error::{Error, Result};
pub use hold::GcHold;
pub use kv::{Kv, Page};
pub use locks::{Blocker, Fate};
pub use pd::Pd;
pub use routing::{Route, Routed};
pub use security::{Security, TlsFiles};
pub use tso::IssuedTs;
