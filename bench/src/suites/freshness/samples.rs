//! Times, and the histogram that is printed of them.

use std::time::{Duration, Instant};

use anyhow::Result;
use tideline_bench::server::Server;

/// The upper bounds of the histogram, in seconds. The replica's own histograms have them too.
const BOUNDS: [f64; 7] = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1];
const APPLIED: &str = "tideline_commit_to_applied_seconds";

pub fn print_heading() {
    let bounds = BOUNDS.map(|bound| format!(" ≤ {} ms |", bound * 1e3)).concat();
    println!("| Time | Samples | p50 | p99 | p99.9 | Most |{bounds}");
    println!("|---|{}", "--:|".repeat(5 + BOUNDS.len()));
}

fn print_row(name: &str, count: f64, quantiles: [String; 4], within: [f64; BOUNDS.len()]) {
    let shares = within.map(|within| format!(" {:.2}% |", 100.0 * within / count)).concat();
    println!("| {name} | {count} | {} |{shares}", quantiles.join(" | "));
}

/// Times taken here.
#[derive(Default)]
pub struct Samples(Vec<Duration>);

impl Samples {
    /// Adds the time since `start`.
    pub fn since(&mut self, start: Instant) {
        self.0.push(start.elapsed());
    }

    pub fn print(mut self, name: &str) {
        self.0.sort();
        let quantile = |share: f64| {
            let rank = (self.0.len() as f64 * share).ceil() as usize;
            self.0
                .get(rank.max(1) - 1)
                .map(|time| format!("{:.2}", time.as_secs_f64() * 1e3))
                .unwrap_or_default()
        };
        let within = BOUNDS.map(|bound| self.0.partition_point(|time| time.as_secs_f64() <= bound) as f64);
        print_row(name, self.0.len() as f64, [0.5, 0.99, 0.999, 1.0].map(quantile), within);
    }
}

/// A reading of the replica's histogram of the time from `commit_ts` until a commit's rows can be scanned.
pub struct Applied {
    count: f64,
    within: [f64; BOUNDS.len()],
}

impl Applied {
    /// Take it while nothing is written, as its parts are read one after another.
    pub async fn read(replica: &Server) -> Result<Self> {
        let mut within = [0.0; BOUNDS.len()];
        for (within, bound) in within.iter_mut().zip(BOUNDS) {
            *within = replica.metric(&format!("{APPLIED}_bucket{{le=\"{bound}\"}}")).await?;
        }
        Ok(Self { count: replica.metric(&format!("{APPLIED}_count")).await?, within })
    }

    /// Prints the commits since `earlier`.
    pub fn print_since(&self, earlier: &Self, name: &str) {
        let within = std::array::from_fn(|bucket| self.within[bucket] - earlier.within[bucket]);
        print_row(name, self.count - earlier.count, Default::default(), within);
    }
}
