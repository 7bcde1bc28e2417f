//! Which partition holds a row, for the schemes that depend on one column in a way that we know.
//!
//! Those are `RANGE`, `LIST` and `HASH` of an integer column or of `YEAR`, `TO_DAYS` or `UNIX_TIMESTAMP` of a
//! date, and `RANGE COLUMNS` or `LIST COLUMNS` of one integer, date or string. Under any other scheme a row may
//! be in any partition. Partitions are named by their position in the definitions.

use std::collections::BTreeMap;
use std::ops::Bound;

use super::{ColumnInfo, PartitionInfo, PartitionKind, Storage, TypeCode};
use crate::collation::Collation;
use crate::time::{Fields, INVALID_BELOW, MICROS_PER_DAY, parse_stored};

/// `TO_DAYS('1970-01-01')`.
const EPOCH_DAY: i64 = 719_528;

/// A stored value that is not NULL.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum PartitionValue {
    /// An integer, or the days or microseconds of a date.
    Integer(i128),
    /// A string.
    Bytes(Vec<u8>),
}

/// What is done to the column's value before it is compared with the partitions' own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Function {
    Identity,
    SortKey(Collation),
    Year,
    ToDays,
    UnixTimestamp,
}

#[derive(Debug, Clone)]
enum Rule {
    /// The bound of each partition, but for a last one that has none.
    Range(Vec<PartitionValue>),
    /// `None` is NULL.
    List {
        listed: BTreeMap<Option<PartitionValue>, usize>,
        default: Option<usize>,
    },
    Hash,
}

/// A scheme that we can follow.
#[derive(Debug, Clone)]
pub struct Placement {
    /// The id of the column that decides.
    pub column_id: i64,
    storage: Storage,
    function: Function,
    rule: Rule,
    count: usize,
}

impl Placement {
    /// `None` unless every part of the scheme is understood.
    pub fn new(columns: &[ColumnInfo], info: &PartitionInfo) -> Option<Self> {
        let expr = info.expr.to_lowercase();
        let (function, name) =
            match (&info.columns[..], expr.strip_suffix(')').and_then(|call| call.split_once('('))) {
                ([only], _) => ("", only.lower.as_str()),
                ([], Some((function, argument))) => (function, unquoted(argument)),
                ([], None) => ("", unquoted(&expr)),
                _ => return None,
            };
        let column = columns.iter().find(|column| column.name.lower == name)?;
        let (field, by_columns) = (&column.field_type, !info.columns.is_empty());
        let function = match (function, field.code) {
            ("", TypeCode::DATE | TypeCode::DATETIME) if by_columns => Function::Identity,
            ("", _) if field.is_integer() => Function::Identity,
            ("", _) if field.is_string() && by_columns => {
                Function::SortKey(Collation::named(&field.collation)?)
            }
            ("year", TypeCode::DATE | TypeCode::DATETIME) => Function::Year,
            ("to_days", TypeCode::DATE | TypeCode::DATETIME) => Function::ToDays,
            ("unix_timestamp", TypeCode::TIMESTAMP) if field.scale <= 0 => Function::UnixTimestamp,
            _ => return None,
        };
        let (storage, count) = (field.storage(), info.definitions.len());
        let mut placement = Self { column_id: column.id, storage, function, rule: Rule::Hash, count };
        placement.rule = match info.kind {
            PartitionKind::RANGE => placement.range(info)?,
            PartitionKind::LIST => placement.list(info)?,
            PartitionKind::HASH if !by_columns => Rule::Hash,
            _ => return None,
        };
        (count > 0).then_some(placement)
    }

    fn range(&self, info: &PartitionInfo) -> Option<Rule> {
        let mut bounds: Vec<_> = info.definitions.iter().map(|each| each.less_than.join(",")).collect();
        bounds.pop_if(|last| last.eq_ignore_ascii_case("MAXVALUE"));
        let bounds = bounds.iter().map(|bound| self.literal(bound)).collect::<Option<Vec<_>>>()?;
        bounds.is_sorted_by(|low, high| low < high).then_some(Rule::Range(bounds))
    }

    fn list(&self, info: &PartitionInfo) -> Option<Rule> {
        let (mut listed, mut default) = (BTreeMap::new(), None);
        for (position, partition) in info.definitions.iter().enumerate() {
            for text in partition.in_values.iter().map(|row| row.join(",")) {
                let earlier = match text.to_uppercase().as_str() {
                    "DEFAULT" => default.replace(position),
                    "NULL" => listed.insert(None, position),
                    _ => listed.insert(Some(self.literal(&text)?), position),
                };
                earlier.is_none().then_some(())?;
            }
        }
        info.definitions
            .iter()
            .all(|each| !each.in_values.is_empty())
            .then_some(Rule::List { listed, default })
    }

    /// A literal with an escape in it is not understood.
    fn literal(&self, text: &str) -> Option<PartitionValue> {
        let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
        let string = || inside('\'').or(inside('"')).filter(|string| !string.contains(['\'', '"', '\\']));
        Some(match (self.function, self.storage) {
            (Function::SortKey(collation), _) => {
                PartitionValue::Bytes(collation.sort_key(string()?.as_bytes()).into())
            }
            (Function::Identity, Storage::Days | Storage::Micros) => {
                // TiDB would complete a short year, and round a fraction.
                let text = string().filter(|text| text.find('-') == Some(4) && !text.contains('.'))?;
                let stored = parse_stored(text, self.storage == Storage::Days)?;
                PartitionValue::Integer((stored >= INVALID_BELOW).then_some(stored)?.into())
            }
            _ => PartitionValue::Integer(text.parse().ok()?),
        })
    }

    /// `None` for a date that is on no calendar.
    fn apply(&self, value: &PartitionValue) -> Option<PartitionValue> {
        let stored = match (value, self.function, self.storage) {
            (PartitionValue::Bytes(string), Function::SortKey(collation), _) => {
                return Some(PartitionValue::Bytes(collation.sort_key(string).into()));
            }
            (PartitionValue::Integer(stored), _, Storage::Days | Storage::Micros) => {
                i64::try_from(*stored).ok().filter(|stored| *stored >= INVALID_BELOW)?
            }
            _ => return Some(value.clone()),
        };
        let is_date = self.storage == Storage::Days;
        Some(PartitionValue::Integer(i128::from(match self.function {
            Function::Identity | Function::SortKey(_) => stored,
            Function::Year => Fields::from_stored(stored, is_date).ok()?.year().into(),
            Function::ToDays => EPOCH_DAY + stored.div_euclid(if is_date { 1 } else { MICROS_PER_DAY }),
            Function::UnixTimestamp => stored.div_euclid(1_000_000).max(0),
        })))
    }

    /// The partition of a value or of NULL, if there is one and we can tell.
    pub fn locate(&self, value: Option<&PartitionValue>) -> Option<usize> {
        let key = match value {
            Some(value) => Some(self.apply(value)?),
            None => None,
        };
        self.locate_key(key)
    }

    fn locate_key(&self, key: Option<PartitionValue>) -> Option<usize> {
        match (&self.rule, key) {
            (Rule::List { listed, default }, key) => listed.get(&key).copied().or(*default),
            (_, None) => Some(0),
            (Rule::Range(bounds), Some(key)) => {
                Some(bounds.partition_point(|bound| *bound <= key)).filter(|position| *position < self.count)
            }
            // TiDB takes an unsigned number's bits as a signed one's.
            (Rule::Hash, Some(PartitionValue::Integer(key))) => {
                Some(((key as i64).unsigned_abs() % self.count as u64) as usize)
            }
            (Rule::Hash, Some(PartitionValue::Bytes(_))) => None,
        }
    }

    /// For each partition, whether it can hold a value between the bounds. Strings are bounded as bytes.
    pub fn between(&self, low: Bound<PartitionValue>, high: Bound<PartitionValue>) -> Vec<bool> {
        let is_point = matches!((&low, &high), (Bound::Included(low), Bound::Included(high)) if low == high);
        // Invalid dates lie between the valid ones, and a function may put them on either side of a bound.
        let is_date = matches!(self.storage, Storage::Days | Storage::Micros);
        let key = |bound, step: i128| match bound {
            Bound::Included(value) => self.apply(&value),
            Bound::Excluded(PartitionValue::Integer(value)) => {
                self.apply(&PartitionValue::Integer(value + step))
            }
            Bound::Excluded(PartitionValue::Bytes(_)) | Bound::Unbounded => None,
        };
        let high = key(high, -i128::from(self.function == Function::Identity));
        let low = key(low, i128::from(!is_date));
        let mut held = vec![false; self.count];
        match (&self.rule, low, high) {
            (_, Some(key), _) if is_point => {
                self.locate_key(Some(key)).into_iter().for_each(|at| held[at] = true)
            }
            _ if matches!(self.function, Function::SortKey(_)) => held.fill(true),
            (Rule::Range(bounds), low, high) => {
                let position = |key: PartitionValue| bounds.partition_point(|bound| *bound <= key);
                let range = low.map_or(0, position)..=high.map_or(self.count, position);
                held.iter_mut().enumerate().for_each(|(at, held)| *held = range.contains(&at));
            }
            (Rule::List { listed, default }, low, high) => {
                let is_inside =
                    |key: &Option<_>| key.is_some() && low <= *key && (high.is_none() || *key <= high);
                let inside = listed.iter().filter(|(key, _)| is_inside(key)).map(|(_, at)| at);
                inside.chain(default).for_each(|at| held[*at] = true);
            }
            (Rule::Hash, ..) => held.fill(true),
        }
        // `TO_DAYS` of an invalid date is NULL.
        if let (Function::ToDays, false, Some(at)) = (self.function, is_point, self.locate_key(None)) {
            held[at] = true;
        }
        held
    }
}

fn unquoted(name: &str) -> &str {
    name.strip_prefix('`').and_then(|name| name.strip_suffix('`')).unwrap_or(name)
}
