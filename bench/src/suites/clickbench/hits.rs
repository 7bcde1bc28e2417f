//! A generated web log, with the 25 columns of ClickBench's `hits` that its queries name, and its primary key.
//!
//! Sites differ in size by Zipf's law. Each day a site has visits, and a visit is a few hits by one user. Pages,
//! referers, phrases and users are drawn by rank with a long tail, and all that belongs to one follows from its
//! rank: a page always has the same URL and title, and a user the same address and screen.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Date32Array, Int16Array, Int32Array, Int64Array, RecordBatch, StringArray,
    TimestampMicrosecondArray,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::data::mix;

pub const DEFINITION: &str = "CREATE TABLE hits (
    CounterID INT NOT NULL, EventDate DATE NOT NULL, UserID BIGINT NOT NULL, EventTime DATETIME NOT NULL,
    WatchID BIGINT NOT NULL, URL TEXT NOT NULL, URLHash BIGINT NOT NULL, Title TEXT NOT NULL,
    Referer TEXT NOT NULL, RefererHash BIGINT NOT NULL, SearchPhrase TEXT NOT NULL,
    SearchEngineID SMALLINT NOT NULL, AdvEngineID SMALLINT NOT NULL, TraficSourceID SMALLINT NOT NULL,
    ClientIP INT NOT NULL, RegionID INT NOT NULL, MobilePhone SMALLINT NOT NULL, MobilePhoneModel TEXT NOT NULL,
    ResolutionWidth SMALLINT NOT NULL, WindowClientWidth SMALLINT NOT NULL, WindowClientHeight SMALLINT NOT NULL,
    IsRefresh SMALLINT NOT NULL, IsLink SMALLINT NOT NULL, IsDownload SMALLINT NOT NULL,
    DontCountHits SMALLINT NOT NULL, PRIMARY KEY (CounterID, EventDate, UserID, EventTime, WatchID))";

/// The site that the last seven queries ask about. It is the 14th largest, with 0.76% of the rows.
pub const SITE: u64 = 62;
const SITE_RANK: u64 = 14;
const SITES: u64 = 6500;
/// July 2013, in days since 1970.
const DAYS: std::ops::Range<u64> = 15_887..15_918;
const DAY_SECONDS: u64 = 86_400;
const BATCH_ROWS: usize = 8192;
const WIDTHS: [u64; 10] = [1368, 1638, 1996, 1087, 1750, 1917, 1297, 1828, 582, 2560];
const LATIN: [&str; 16] =
    ["ka", "ro", "mi", "ten", "sha", "vo", "li", "dex", "an", "pro", "ut", "ne", "zy", "bor", "go", "ol"];
const CYRILLIC: [&str; 16] =
    ["ка", "ро", "ми", "тен", "ша", "во", "ли", "да", "ан", "про", "ут", "не", "зы", "бор", "го", "ол"];

/// Fields are in key order first. The rest are ranks.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Hit {
    site: u64,
    day: u64,
    user_id: i64,
    second: u64,
    watch_id: i64,
    user: u64,
    page: u64,
    referer: Option<u64>,
    phrase: Option<u64>,
}

/// Exactly `rows` rows, in key order.
pub fn generate(rows: u64, seed: u64) -> impl Iterator<Item = RecordBatch> {
    // A permutation of the ranks, since 2,999 and the number of sites have no common factor.
    let weight =
        |site: u64| 1.0 / ((site * 2999 + SITES * 2999 + SITE_RANK - 1 - SITE * 2999) % SITES + 1) as f64;
    let rows_per_weight = rows as f64 / (0..SITES).map(weight).sum::<f64>();
    let (mut random, mut owed) = (SmallRng::seed_from_u64(seed), 0.5);
    let days = (0..SITES).flat_map(|site| DAYS.map(move |day| (site, day)));
    let mut hits = days.flat_map(move |(site, day)| {
        let site_rows = weight(site) * rows_per_weight;
        owed += site_rows / DAYS.count() as f64;
        let count = owed as usize;
        owed -= count as f64;
        let mut hits = Vec::with_capacity(count);
        while hits.len() < count {
            visit(&mut random, (site, day), site_rows as u64, rows, &mut hits);
        }
        hits.truncate(count);
        hits.sort_unstable();
        hits
    });
    std::iter::from_fn(move || {
        let hits: Vec<_> = hits.by_ref().take(BATCH_ROWS).collect();
        (!hits.is_empty()).then(|| batch(&hits))
    })
}

fn visit(random: &mut SmallRng, (site, day): (u64, u64), site_rows: u64, rows: u64, hits: &mut Vec<Hit>) {
    let user = (random.random::<f64>().powi(2) * (rows / 2) as f64) as u64;
    let mut second = random.random_range(0..DAY_SECONDS);
    loop {
        hits.push(Hit {
            site,
            day,
            user_id: user_id(user),
            second,
            watch_id: random.random_range(1 << 62..i64::MAX),
            user,
            page: zipf(random.random(), site_rows / 2 + 1, 0.3),
            referer: random.random_bool(0.81).then(|| zipf(random.random(), rows * 2, 0.3)),
            phrase: random.random_bool(0.13).then(|| zipf(random.random(), rows / 2, 10.0)),
        });
        second = (second + random.random_range(1..120)).min(DAY_SECONDS - 1);
        if random.random_bool(0.25) {
            return;
        }
    }
}

fn batch(hits: &[Hit]) -> RecordBatch {
    let each = || hits.iter();
    let small = |value: fn(&Hit) -> u64| {
        Arc::new(each().map(|hit| value(hit) as i16).collect::<Int16Array>()) as ArrayRef
    };
    let int = |value: fn(&Hit) -> u64| {
        Arc::new(each().map(|hit| value(hit) as i32).collect::<Int32Array>()) as ArrayRef
    };
    let big = |value: fn(&Hit) -> i64| Arc::new(each().map(value).collect::<Int64Array>()) as ArrayRef;
    let text =
        |value: fn(&Hit) -> String| Arc::new(StringArray::from_iter_values(each().map(value))) as ArrayRef;
    let micros = each().map(|hit| (hit.day * DAY_SECONDS + hit.second) as i64 * 1_000_000);
    let columns = [
        ("CounterID", int(|hit| hit.site)),
        ("EventDate", Arc::new(Date32Array::from_iter_values(each().map(|hit| hit.day as i32)))),
        ("UserID", big(|hit| hit.user_id)),
        ("EventTime", Arc::new(TimestampMicrosecondArray::from_iter_values(micros))),
        ("WatchID", big(|hit| hit.watch_id)),
        ("URL", text(|hit| url(hit.site, url_hash(hit.site, hit.page) as u64))),
        ("URLHash", big(|hit| url_hash(hit.site, hit.page))),
        ("Title", text(|hit| title(hit.site, hit.page / 3))),
        ("Referer", text(|hit| hit.referer.map_or_else(String::new, referer))),
        ("RefererHash", big(|hit| hit.referer.map_or(0, referer_hash))),
        (
            "SearchPhrase",
            text(|hit| hit.phrase.map_or_else(String::new, |rank| words(mix(rank, 1), 2..7, &CYRILLIC, ' '))),
        ),
        ("SearchEngineID", small(|hit| hit.phrase.map_or(0, |_| 2 + zipf(hit.chance(1), 90, 0.02)))),
        ("AdvEngineID", small(|hit| hit.flag(2, 0.0063) * (2 + zipf(hit.chance(3), 18, 0.1)))),
        ("TraficSourceID", small(|hit| zipf(hit.chance(4), 11, 1.0).wrapping_sub(1))),
        ("ClientIP", int(|hit| mix(hit.user / 2, 2))),
        ("RegionID", int(|hit| mix(zipf(mix(hit.user / 2, 3), 9000, 0.2), 4) % 130_000)),
        ("MobilePhone", small(|hit| hit.phone().map_or(0, |model| 1 + mix(model + hit.user % 2, 5) % 40))),
        (
            "MobilePhoneModel",
            text(|hit| hit.phone().map_or_else(String::new, |model| words(mix(model, 6), 1..3, &LATIN, ' '))),
        ),
        ("ResolutionWidth", small(Hit::width)),
        ("WindowClientWidth", small(|hit| hit.width() - zipf(mix(hit.user, 7), 400, 1.0))),
        ("WindowClientHeight", small(|hit| hit.width() * 9 / 16 - zipf(mix(hit.user, 8), 300, 5.0))),
        ("IsRefresh", small(|hit| hit.flag(5, 0.07))),
        ("IsLink", small(|hit| hit.flag(6, 0.07))),
        ("IsDownload", small(|hit| hit.flag(7, 0.005))),
        ("DontCountHits", small(|hit| hit.flag(8, 0.1))),
    ];
    RecordBatch::try_from_iter(columns).expect("the columns are of one length")
}

impl Hit {
    /// Random bits of this hit's own.
    fn chance(&self, salt: u64) -> u64 {
        mix(self.watch_id as u64, salt)
    }

    fn flag(&self, salt: u64, share: f64) -> u64 {
        (fraction(self.chance(salt)) < share).into()
    }

    fn phone(&self) -> Option<u64> {
        (fraction(mix(self.user, 9)) < 0.056).then(|| zipf(mix(self.user, 10), 160, 0.01))
    }

    fn width(&self) -> u64 {
        WIDTHS[zipf(mix(self.user, 11), WIDTHS.len() as u64, 1.0) as usize]
    }
}

pub fn user_id(rank: u64) -> i64 {
    (mix(rank, 12) >> 1) as i64
}

pub fn url_hash(site: u64, page: u64) -> i64 {
    mix(page * SITES + site, 13) as i64
}

pub fn referer_hash(rank: u64) -> i64 {
    mix(rank, 14) as i64
}

fn referer(rank: u64) -> String {
    url(zipf(mix(rank, 15), 100_000, 1.0), referer_hash(rank) as u64)
}

fn url(site: u64, page: u64) -> String {
    let host = mix(site, 16);
    let start = ["http://", "http://www.", "https://"][host as usize % 3];
    let path = words(page, 1..6 + host % 16, &LATIN, '/');
    let from = if mix(page, 17).is_multiple_of(5000) {
        ["&from=google", "&from=www.google.ru"][page as usize % 2]
    } else {
        ""
    };
    format!("{start}{}.ru/{path}?id={}{from}", words(host, 2..3, &LATIN, '-'), page >> 32)
}

fn title(site: u64, group: u64) -> String {
    let bits = mix(group * SITES + site, 18);
    let end = if bits.is_multiple_of(2000) { " - Google" } else { "" };
    if fraction(bits) < 0.15 { String::new() } else { words(bits, 3..12, &CYRILLIC, ' ') + end }
}

/// Some words of a vocabulary of 65,536, in which the common ones are short.
fn words(bits: u64, count: std::ops::Range<u64>, syllables: &[&str; 16], separator: char) -> String {
    let mut text = String::with_capacity(128);
    for index in 0..count.start + mix(bits, 19) % (count.end - count.start) {
        let mut word = 16 + zipf(mix(bits, 20 + index), 1 << 16, 3.0);
        while word > 0 {
            text.push_str(syllables[word as usize % 16]);
            word /= 16;
        }
        text.push(separator);
    }
    text.pop();
    text
}

/// A rank below `ranks`, whose chance falls as 1 / (rank + `flatness`).
fn zipf(bits: u64, ranks: u64, flatness: f64) -> u64 {
    ((flatness * ((ranks as f64 / flatness + 1.0).powf(fraction(bits)) - 1.0)) as u64).min(ranks - 1)
}

fn fraction(bits: u64) -> f64 {
    bits as f64 / u64::MAX as f64
}
