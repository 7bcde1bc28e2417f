//! Benchmarks beside DuckDB and ClickHouse.

fn main() {}
