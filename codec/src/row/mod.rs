//! Rows, between TiDB's two formats and Arrow columns.
//!
//! A row is a handle and a value. The value maps column ids to cells and names no schema version, so it is
//! decoded against a [`RowLayout`]: every column id that the table is known to have had. A column that a row
//! lacks is *absent*, which is not NULL: what it reads as depends on the schema at the time of the read.
//!
//! Format 1 is a run of (id, value) [`crate::datum`] pairs. Format 2 has sorted ids, offsets and untyped cells.

mod decoder;
mod encoder;
mod layout;
mod v2;
mod values;

pub use decoder::{DecodedColumn, RowDecoder, RowError};
pub use encoder::{HandleEncoder, RowEncoder, RowFormat};
pub use layout::RowLayout;
pub use v2::Builder as RowBuilder;
pub(crate) use values::Values;
