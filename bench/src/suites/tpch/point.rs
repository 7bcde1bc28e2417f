//! Whole rows by primary key, one or a short range, from a small table and from large ones.
//!
//! Each shape is asked with many random keys, and then with the same keys again. Only the second pass is sure
//! to find its columns in the cache.

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tideline_bench::answer::Answer;
use tpchgen::generators::OrderGenerator;

use crate::engine::{Engine, Measured, Query, Timed, median};

pub const KEYS: usize = 200;
pub const PASSES: [&str; 2] = ["new keys", "the same keys again"];
const NATIONS: i64 = 25;
const ORDERS_AT_SF1: f64 = 1.5e6;

/// A name, and a query in which `?` stands for a key. A range of 100 order keys holds about 25 orders.
const SHAPES: [(&str, &str); 6] = [
    ("One nation", "SELECT * FROM nation WHERE n_nationkey = ?"),
    ("One order", "SELECT * FROM orders WHERE o_orderkey = ?"),
    ("One order's price", "SELECT o_totalprice FROM orders WHERE o_orderkey = ?"),
    ("25 orders", "SELECT * FROM orders WHERE o_orderkey BETWEEN ? AND ? + 99 ORDER BY o_orderkey"),
    ("One line item", "SELECT * FROM lineitem WHERE l_orderkey = ? AND l_linenumber = 1"),
    ("An order's items", "SELECT * FROM lineitem WHERE l_orderkey = ? ORDER BY l_linenumber"),
];

pub fn queries() -> Vec<Query> {
    SHAPES.map(|(name, sql)| Query::new(name, sql)).into()
}

/// For each pass, the median time of each shape and all its answers.
pub async fn measure(name: &'static str, engine: &mut impl Engine, sf: f64) -> [Measured; 2] {
    let (mut passes, mut random) = (PASSES.map(|_| Measured::new(name)), SmallRng::seed_from_u64(0));
    for Query { name, sql } in queries() {
        let mut key = || match sql.contains("nation") {
            true => random.random_range(0..NATIONS),
            false => OrderGenerator::make_order_key(random.random_range(1..=(ORDERS_AT_SF1 * sf) as i64)),
        };
        let statements: Vec<_> = (0..KEYS).map(|_| sql.replace('?', &key().to_string())).collect();
        for pass in &mut passes {
            pass.outcomes.insert(name.clone(), once_each(engine, &statements).await);
        }
    }
    passes
}

async fn once_each(engine: &mut impl Engine, statements: &[String]) -> Result<Timed> {
    let (mut rows, mut seconds) = (Vec::new(), Vec::new());
    for sql in statements {
        let timed = engine.query(sql).await?;
        ensure!(!timed.answer.0.is_empty(), "`{sql}` found no row");
        rows.extend(timed.answer.0);
        seconds.push(timed.seconds);
    }
    Ok(Timed { answer: Answer(rows), seconds: median(&mut seconds) })
}
