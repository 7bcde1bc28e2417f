//! Tests of the store through its public interface.

mod concurrency;
mod failures;
mod filters;
mod harness;
mod model;
mod rows;
mod scans;
