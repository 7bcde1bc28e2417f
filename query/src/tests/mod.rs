//! Queries over a columnar store with no cluster, held to MySQL's answers and to DataFusion's own operators.

mod fixture;
mod generator;
mod oracle;
mod random;
mod statements;
mod suite;
mod tables;
