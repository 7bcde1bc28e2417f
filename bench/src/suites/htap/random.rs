//! TPC-C's random values.

use std::ops::RangeInclusive;

use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

const SYLLABLES: [&str; 10] =
    ["BAR", "OUGHT", "ABLE", "PRI", "PRES", "ESE", "ANTI", "CALLY", "ATION", "EING"];

pub struct Random(SmallRng);

impl Random {
    pub fn new(seed: i64) -> Self {
        Self(SmallRng::seed_from_u64(seed.cast_unsigned()))
    }

    pub fn number(&mut self, range: RangeInclusive<i64>) -> i64 {
        self.0.random_range(range)
    }

    /// From 1 to `last`, with some values far likelier than others: the specification's NURand.
    pub fn skewed(&mut self, mask: i64, last: i64) -> i64 {
        (self.number(0..=mask) | self.number(1..=last)) % last + 1
    }

    /// The numbers from 1 to `last`.
    pub fn shuffled(&mut self, last: i64) -> Vec<i64> {
        let mut numbers = Vec::from_iter(1..=last);
        numbers.shuffle(&mut self.0);
        numbers
    }

    pub fn text(&mut self, len: RangeInclusive<i64>) -> String {
        let len = self.number(len) as usize;
        Alphanumeric.sample_string(&mut self.0, len)
    }

    pub fn digits(&mut self, len: usize) -> String {
        (0..len).map(|_| self.0.random_range('0'..='9')).collect()
    }

    pub fn last_name(&mut self) -> String {
        let number = self.skewed(255, 1000) as usize - 1;
        [100, 10, 1].map(|unit| SYLLABLES[number / unit % 10]).concat()
    }

    /// A name, two streets, a city, a state and a postcode.
    pub fn address(&mut self, name: String) -> [String; 6] {
        let [first, second, city] = [(); 3].map(|()| self.text(10..=20));
        [name, first, second, city, self.text(2..=2), self.digits(4) + "11111"]
    }
}
