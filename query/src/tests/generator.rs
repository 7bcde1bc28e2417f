//! Seeded random queries from `tests/sql/grammar.txt`, answered by a real MySQL and by us.

use std::collections::{BTreeMap, HashMap};

use rand::prelude::*;
use regex::{Captures, Regex};

use super::oracle;
use super::tables::{FOLDER, Layout, load};
use crate::ErrorKind;

const DEFAULT_SEEDS: u64 = 20_000;

struct Rule<'a> {
    choices: Vec<&'a str>,
    /// How many of them, from the first, are taken deep in a query.
    shallow: usize,
}

struct Grammar<'a> {
    rules: HashMap<&'a str, Rule<'a>>,
    usage: Regex,
}

impl<'a> Grammar<'a> {
    fn new(text: &'a str) -> Self {
        let rule = |line: &'a str| {
            let (name, choices) = line.split_once(':').filter(|_| !line.starts_with('#'))?;
            let (first, rest) =
                choices.split_once("¦¦").map_or((choices, None), |(first, rest)| (first, Some(rest)));
            let choices =
                [first].into_iter().chain(rest).flat_map(|part| part.split('¦')).map(str::trim).collect();
            Some((name, Rule { choices, shallow: first.split('¦').count() }))
        };
        Self {
            rules: text.lines().filter_map(rule).collect(),
            usage: Regex::new(r"<(!?)([a-z0-9]+)(?::(\w))?>|@").unwrap(),
        }
    }

    fn query(&self, seed: u64) -> String {
        let mut rng = StdRng::seed_from_u64(seed);
        let depth = rng.random_range(2..=5);
        self.expand("query", "a", depth + 1, &mut (rng, HashMap::new()))
    }

    fn expand(
        &self,
        name: &str,
        alias: &str,
        depth: u32,
        state: &mut (StdRng, HashMap<String, String>),
    ) -> String {
        let Rule { choices, shallow } = &self.rules[name];
        let choice = choices[state.0.random_range(0..if depth == 0 { *shallow } else { choices.len() })];
        let replace = |usage: &Captures<'_>| {
            let Some(name) = usage.get(2).map(|name| name.as_str()) else { return alias.to_owned() };
            let text = self.expand(
                name,
                usage.get(3).map_or(alias, |it| it.as_str()),
                depth.saturating_sub(1),
                state,
            );
            if usage[1].is_empty() { text } else { state.1.entry(name.into()).or_insert(text).clone() }
        };
        self.usage.replace_all(choice, replace).into_owned()
    }
}

/// Fails on any answer that is not MySQL's. `TIDELINE_SEEDS` is a number of queries, or a range such as `5..9`.
#[tokio::test]
#[ignore = "needs TIDELINE_MYSQL"]
async fn random_queries_get_mysqls_answer_or_an_error() {
    let seeds = std::env::var("TIDELINE_SEEDS").map_or(0..DEFAULT_SEEDS, |text| {
        let (start, end) = text.split_once("..").unwrap_or(("0", &text));
        start.parse().unwrap()..end.parse().unwrap()
    });
    let text = std::fs::read_to_string(format!("{FOLDER}/grammar.txt")).unwrap();
    let grammar = Grammar::new(&text);
    let queries: Vec<_> = seeds.clone().map(|seed| grammar.query(seed)).collect();
    let fixtures = [Layout::Delta, Layout::Stable, Layout::Mixed, Layout::Restarted].map(load);
    let (mut tally, mut wrong) = (BTreeMap::<String, usize>::new(), 0);
    let contradictions = std::fs::read_to_string(format!("{FOLDER}/contradictions.txt")).unwrap();
    let contradictions = Vec::from_iter(contradictions.lines().filter(|line| line.starts_with("SELECT")));
    let reworded = |sql: &str| Some(contradictions.chunks(2).find(|pair| pair[0] == sql)?[1].to_owned());
    for ((seed, sql), theirs) in seeds.zip(&queries).zip(oracle::ask(&queries)) {
        let ours = fixtures[seed as usize % fixtures.len()].run(sql).await;
        let is_ordered =
            sql.starts_with("SELECT a.id FROM") && sql.contains("ORDER BY") || sql.ends_with("LIMIT 5");
        let verdict = match (&ours, &theirs) {
            (Ok(ours), Ok(theirs)) if ours.agrees(sql, theirs, is_ordered) => "the same rows".into(),
            (Ok(ours), Ok(_))
                if let Some(Ok(theirs)) = reworded(sql).and_then(|sql| oracle::ask(&[sql]).pop())
                    && ours.agrees(sql, &theirs, is_ordered) =>
            {
                "MySQL's rows for a query that means the same".into()
            }
            (Err(error), Err(_)) if error.kind != ErrorKind::Internal => "an error from both".into(),
            (Err(error), Ok(_)) if error.kind == ErrorKind::Unsupported => {
                format!("refused: {:.40}", error.message)
            }
            // Whether an overflow is met depends on the order in which an engine evaluates and skips expressions.
            (Err(error), Ok(_)) if error.message.contains("out of range") => "an overflow only here".into(),
            (Ok(_), Err(error)) if error.starts_with("ERROR 1690") => "an overflow only in MySQL".into(),
            _ => {
                wrong += 1;
                println!(
                    "seed {seed}: {sql}\n  we gave {:?}\n  MySQL gave {theirs:?}",
                    ours.map(|it| it.printed())
                );
                "different".into()
            }
        };
        *tally.entry(verdict).or_default() += 1;
    }
    println!("{tally:#?}");
    assert_eq!(wrong, 0);
}
