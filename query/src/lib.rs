//! DataFusion and Flight SQL over the replica.

mod error;
mod session;
mod writer;

pub use error::{Error, ErrorKind};
pub use session::{ReadEngine, Session};
pub use writer::{Write, Writer};
