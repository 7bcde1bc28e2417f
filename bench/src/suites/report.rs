//! A suite's results, as Markdown tables, as JSON and as a chart.
//!
//! A table's first engine is the one under test, and each other has a ratio to it: above 1, the first did better.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::engine::{Measured, Query};
use crate::{chart, setup};

#[derive(clap::Args)]
pub struct Output {
    /// Where to write the results; the chart goes beside them, as .svg [default: target/bench/SUITE.json]
    #[arg(long, value_name = "PATH")]
    json: Option<PathBuf>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Milliseconds,
    Seconds,
    Mebibytes,
    RowsPerSecond,
    PerSecond,
    BytesPerByte,
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Milliseconds => "milliseconds",
            Self::Seconds => "seconds",
            Self::Mebibytes => "MiB",
            Self::RowsPerSecond => "rows a second",
            Self::PerSecond => "each second",
            Self::BytesPerByte => "bytes for each byte of rows",
        }
    }

    fn ratio(self, ours: f64, theirs: f64) -> f64 {
        match self {
            Self::Milliseconds | Self::Seconds | Self::Mebibytes | Self::BytesPerByte => theirs / ours,
            Self::RowsPerSecond | Self::PerSecond => ours / theirs,
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    suite: &'static str,
    /// The size of the data, and whatever else a reader needs to repeat the run.
    conditions: String,
    threads: usize,
    /// The version of each peer.
    pub versions: BTreeMap<&'static str, String>,
    figures: Vec<Figure>,
    tables: Vec<Table>,
    /// Each answer that is missing, or is not what it should be.
    pub differences: Vec<String>,
}

#[derive(Serialize)]
struct Figure {
    name: String,
    value: f64,
    unit: Unit,
}

#[derive(Serialize)]
pub struct Table {
    pub title: String,
    pub unit: Unit,
    /// The order of each line's `values`.
    pub engines: Vec<&'static str>,
    pub lines: Vec<Line>,
}

#[derive(Serialize)]
pub struct Line {
    pub name: String,
    /// None where an engine failed, or has no counterpart.
    pub values: Vec<Option<f64>>,
    /// One for each engine after the first.
    ratios: Vec<Option<f64>>,
}

impl Report {
    pub fn new(suite: &'static str, conditions: String) -> Self {
        let (versions, figures, tables, differences) = Default::default();
        Self { suite, conditions, threads: setup::threads(), versions, figures, tables, differences }
    }

    /// Adds a number that stands alone.
    pub fn figure(&mut self, name: &str, value: f64, unit: Unit) {
        self.figures.push(Figure { name: name.to_owned(), value, unit });
    }

    /// Adds a table. Each row has a name, and a value for each engine.
    pub fn table(
        &mut self,
        title: &str,
        unit: Unit,
        engines: &[&'static str],
        rows: impl IntoIterator<Item = (String, Vec<Option<f64>>)>,
    ) {
        let line = |(name, values): (String, Vec<Option<f64>>)| {
            let ratios = values[1..].iter().map(|&theirs| Some(unit.ratio(values[0]?, theirs?))).collect();
            Line { name, values, ratios }
        };
        let lines = rows.into_iter().map(line).collect();
        self.tables.push(Table { title: title.to_owned(), unit, engines: engines.to_vec(), lines });
    }

    /// Adds a table of times, and checks each engine's answers against the first's. An engine that lacks a
    /// time has no geometric mean.
    pub fn compare<'a>(
        &mut self,
        title: &str,
        queries: &[Query],
        engines: impl IntoIterator<Item = &'a Measured>,
    ) {
        let engines: Vec<_> = engines.into_iter().collect();
        let mut rows = Vec::new();
        for Query { name, .. } in queries {
            for each in &engines {
                let fault = match (engines[0].outcomes.get(name), each.outcomes.get(name)) {
                    (_, Some(Err(error))) => Some(format!("{} failed: {error:#}", each.engine)),
                    (Some(Ok(ours)), Some(Ok(theirs))) => (each.check)(&ours.answer, &theirs.answer)
                        .err()
                        .map(|error| format!("against {}, {error}", each.engine)),
                    _ => None,
                };
                self.differences.extend(fault.map(|fault| format!("{title}, {name}: {fault}")));
            }
            let time = |each: &&Measured| Some(each.outcomes.get(name)?.as_ref().ok()?.seconds * 1e3);
            rows.push((name.clone(), engines.iter().map(time).collect::<Vec<_>>()));
        }
        self.times(title, &Vec::from_iter(engines.iter().map(|each| each.engine)), rows);
    }

    /// Adds a table of milliseconds, with their geometric mean.
    pub fn times(
        &mut self,
        title: &str,
        engines: &[&'static str],
        mut rows: Vec<(String, Vec<Option<f64>>)>,
    ) {
        if rows.len() > 1 {
            let mean = |engine: usize| {
                let logarithms = rows.iter().map(|(_, times)| times[engine].map(f64::ln));
                Some((logarithms.sum::<Option<f64>>()? / rows.len() as f64).exp())
            };
            rows.push(("Geometric mean".to_owned(), (0..engines.len()).map(mean).collect()));
        }
        self.table(title, Unit::Milliseconds, engines, rows);
    }

    /// Prints the report and writes its files. Fails if it has differences.
    pub fn publish(self, output: &Output) -> Result<()> {
        print!("{self}");
        let json = output.json.clone().unwrap_or(setup::directory()?.join(format!("{}.json", self.suite)));
        let svg = chart::draw(&self.heading(), &self.tables)?;
        for (path, text) in [(json.with_extension("svg"), svg), (json, serde_json::to_string_pretty(&self)?)]
        {
            std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
            eprintln!("Wrote {}", path.display());
        }
        ensure!(self.differences.is_empty(), "{} answers are wrong or missing", self.differences.len());
        Ok(())
    }

    fn heading(&self) -> String {
        format!("{}: {}, {} threads", self.suite, self.conditions, self.threads)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n{}", self.heading())?;
        self.versions.iter().try_for_each(|(engine, version)| writeln!(f, "{engine}: {version}"))?;
        for Figure { name, value, unit } in &self.figures {
            writeln!(f, "{name}: {value:.1} {}", unit.name())?;
        }
        writeln!(f, "Where a ratio is above 1, the first column did better.")?;
        self.tables.iter().try_for_each(|table| writeln!(f, "\n{table}"))?;
        match (self.differences.is_empty(), self.versions.is_empty()) {
            (true, true) => writeln!(f, "Every check passed, but no peer ran."),
            (true, false) => writeln!(f, "All answers agree."),
            (false, _) => {
                self.differences.iter().try_for_each(|difference| writeln!(f, "WRONG: {difference}"))
            }
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if matches!(self.unit, Unit::RowsPerSecond | Unit::PerSecond) { 0 } else { 2 };
        let number =
            |value: &Option<f64>| value.map_or_else(String::new, |value| format!("{value:.digits$}"));
        let mut rows = vec![vec![String::new(), self.engines[0].to_owned()]];
        rows[0].extend(self.engines[1..].iter().flat_map(|&peer| [peer, "Ratio"]).map(str::to_owned));
        for line in &self.lines {
            let mut cells = vec![line.name.clone(), number(&line.values[0])];
            for (value, ratio) in line.values[1..].iter().zip(&line.ratios) {
                cells.extend([number(value), ratio.map_or_else(String::new, |ratio| format!("{ratio:.2}×"))]);
            }
            rows.push(cells);
        }
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(2, usize::max);
        let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
        let rule = |(column, &width)| format!("{:->width$}", if column == 0 { "" } else { ":" });
        rows.insert(1, widths.iter().enumerate().map(rule).collect());
        writeln!(f, "{}, in {}\n", self.title, self.unit.name())?;
        for row in rows {
            write!(f, "| {:1$} |", row[0], widths[0])?;
            row.iter().zip(&widths).skip(1).try_for_each(|(cell, &width)| write!(f, " {cell:>width$} |"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}
