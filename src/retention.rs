//! The flags that say how long a replica keeps history.

use std::time::Duration;

#[derive(Clone, Copy, clap::Args)]
pub struct Retention {
    /// Keep this much history for AS OF TIMESTAMP, such as 48h, even once the cluster has collected it
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
    retain: Duration,
    /// A query or transaction that holds its snapshot for longer loses it
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = humantime::parse_duration)]
    max_pin_age: Duration,
}

impl From<Retention> for tideline_learner::Retention {
    fn from(Retention { retain, max_pin_age }: Retention) -> Self {
        Self { retain, max_pin_age }
    }
}
