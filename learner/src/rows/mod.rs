//! From TiKV's keys and rows to the columnar store's tables and versions.

mod convert;
mod layouts;
mod ranges;
mod tenure;

pub(crate) use convert::{Converter, Undecoded};
pub use layouts::Layouts;
pub(crate) use ranges::KeyRange;
