//! Queries over a columnar store with no cluster, held to stock DataFusion over the same rows in memory.

mod fixture;
mod random;
mod statements;
