//! A suite's results, as Markdown tables and as JSON. A ratio is a peer's time over Tideline's: above 1,
//! Tideline is faster.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use serde::Serialize;

use crate::engine::{Engine, Timed};
use crate::setup::Setup;

/// One engine's results for one list of queries.
pub struct Measured {
    pub engine: &'static str,
    pub queries: Vec<Timed>,
}

impl Measured {
    pub async fn of(
        name: &'static str,
        engine: &mut impl Engine,
        queries: &[impl AsRef<str>],
        setup: &Setup,
    ) -> Result<Self> {
        eprintln!("Timing {name}");
        let mut measured = Self { engine: name, queries: Vec::new() };
        for sql in queries {
            measured.queries.push(engine.measure(sql.as_ref(), setup.runs).await?);
        }
        Ok(measured)
    }
}

#[derive(Serialize)]
pub struct Report {
    pub suite: &'static str,
    scale_factor: f64,
    threads: usize,
    runs: usize,
    /// The version of each peer.
    pub versions: BTreeMap<&'static str, String>,
    /// From starting the playground to the first answer from its replica.
    pub load_seconds: f64,
    sections: Vec<Section>,
    /// Each answer that is not what it should be.
    pub differences: Vec<String>,
}

#[derive(Serialize)]
struct Section {
    title: String,
    /// The regions that hold the tables queried.
    regions: i64,
    /// Tideline, then its peers: the order of each line's `milliseconds`.
    engines: Vec<&'static str>,
    queries: Vec<Line>,
    geometric_mean: Line,
}

#[derive(Serialize)]
struct Line {
    name: String,
    milliseconds: Vec<f64>,
    /// One for each peer.
    ratios: Vec<f64>,
}

impl Line {
    fn new(name: &str, milliseconds: Vec<f64>) -> Self {
        let ratios = milliseconds[1..].iter().map(|peer| peer / milliseconds[0]).collect();
        Self { name: name.to_owned(), milliseconds, ratios }
    }
}

impl Report {
    pub fn new(suite: &'static str, setup: &Setup) -> Self {
        Self {
            suite,
            scale_factor: setup.scale_factor,
            threads: setup.threads,
            runs: setup.runs,
            versions: BTreeMap::new(),
            load_seconds: 0.0,
            sections: Vec::new(),
            differences: Vec::new(),
        }
    }

    /// Adds a table of times, and checks each peer's answers against Tideline's, which come first.
    pub fn add(&mut self, title: &str, regions: i64, names: &[impl AsRef<str>], engines: &[Measured]) {
        let mut queries = Vec::new();
        for (index, name) in names.iter().map(AsRef::as_ref).enumerate() {
            for peer in &engines[1..] {
                if let Err(error) = engines[0].queries[index].answer.check(&peer.queries[index].answer) {
                    self.differences.push(format!("{title}, {name}, against {}: {error}", peer.engine));
                }
            }
            queries.push(Line::new(
                name,
                engines.iter().map(|each| each.queries[index].seconds * 1e3).collect(),
            ));
        }
        let mean = |engine: usize| {
            let logarithms = queries.iter().map(|line| line.milliseconds[engine].ln());
            (logarithms.sum::<f64>() / queries.len() as f64).exp()
        };
        let geometric_mean = Line::new("Geometric mean", (0..engines.len()).map(mean).collect());
        let engines = engines.iter().map(|each| each.engine).collect();
        self.sections.push(Section { title: title.to_owned(), regions, engines, queries, geometric_mean });
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { suite, scale_factor, threads, runs, load_seconds, .. } = self;
        writeln!(
            f,
            "\n{suite}: SF{scale_factor}, {threads} threads, medians of {runs} runs in milliseconds"
        )?;
        for (engine, version) in &self.versions {
            writeln!(f, "{engine}: {version}")?;
        }
        writeln!(f, "Tideline went from nothing to queryable in {load_seconds:.1} s.")?;
        writeln!(f, "A ratio is the peer's time over Tideline's: above 1, Tideline is faster.")?;
        for section in &self.sections {
            writeln!(f, "\n{section}")?;
        }
        if self.differences.is_empty() {
            writeln!(f, "All answers agree.")?;
        }
        self.differences.iter().try_for_each(|difference| writeln!(f, "DIFFERENT: {difference}"))
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} (regions: {})\n", self.title, self.regions)?;
        write!(f, "| {:14} | {:>8} |", "Query", self.engines[0])?;
        self.engines[1..].iter().try_for_each(|peer| write!(f, " {peer:>13} | {:>7} |", "Ratio"))?;
        writeln!(
            f,
            "\n|{:-<16}|{:->10}|{}",
            "",
            ":",
            "--------------:|--------:|".repeat(self.engines.len() - 1)
        )?;
        for line in self.queries.iter().chain([&self.geometric_mean]) {
            write!(f, "| {:14} | {:8.2} |", line.name, line.milliseconds[0])?;
            for (milliseconds, ratio) in line.milliseconds[1..].iter().zip(&line.ratios) {
                write!(f, " {milliseconds:13.2} | {ratio:6.2}× |")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
