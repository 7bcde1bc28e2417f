//! Groups, numbered twice: within a pack by the codes of its key columns, which costs no hashing for each row,
//! and across packs by their values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{ArrowNativeType, DataType, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use foldhash::HashMap;
use tideline_columnar::scan::{Narrow, NarrowValues, Offsets, Pack, Value};
use tideline_columnar::with_offsets;

use super::kernels::{self, Chunk};
use super::program::{Program, Reduce, State};
use crate::Error;
use crate::scan::scalar;

/// The most combinations of codes that a folded pack may have.
const MAX_COMBINATIONS: usize = 1024;

/// One key column of a pack.
struct Key {
    narrow: Arc<Narrow>,
    codes: Offsets,
    /// The number of codes. If the column has NULLs, the last code stands for them.
    size: usize,
}

enum KeyValue<'a> {
    Null,
    Integer(i128),
    Bytes(&'a [u8]),
}

impl Key {
    fn new(narrow: Arc<Narrow>) -> Option<Self> {
        let (codes, last) = match &narrow.values {
            NarrowValues::Integers(frame) => (&frame.offsets, usize::try_from(frame.max - frame.base).ok()?),
            NarrowValues::Dictionary { codes, entries } => (codes, entries.bytes().len() - 1),
            NarrowValues::Floats(_) | NarrowValues::Strings(_) | NarrowValues::Wide(_) => return None,
        };
        let size = last.checked_add(1 + usize::from(narrow.nulls.is_some()))?;
        Some(Self { codes: codes.clone(), size, narrow })
    }

    fn value(&self, code: usize) -> KeyValue<'_> {
        match &self.narrow.values {
            _ if self.narrow.nulls.is_some() && code + 1 == self.size => KeyValue::Null,
            NarrowValues::Integers(frame) => KeyValue::Integer(frame.base + code as i128),
            NarrowValues::Dictionary { entries, .. } => KeyValue::Bytes(entries.bytes().value(code)),
            NarrowValues::Floats(_) | NarrowValues::Strings(_) | NarrowValues::Wide(_) => {
                unreachable!("not a key")
            }
        }
    }
}

/// The key columns of a pack. A row's *combination* is its codes read as digits, the first key's lowest.
pub(super) struct Keys(Vec<Key>);

impl Keys {
    /// `None` if the columns have no codes, or too many.
    pub(super) fn of(pack: &Pack, columns: &[usize]) -> tideline_columnar::Result<Option<Self>> {
        let keys = columns
            .iter()
            .map(|column| pack.narrow(*column).map(Key::new))
            .collect::<Result<Option<_>, _>>()?;
        Ok(keys.map(Self).filter(|keys| keys.combinations() <= MAX_COMBINATIONS))
    }

    pub(super) fn combinations(&self) -> usize {
        self.0.iter().map(|key| key.size).fold(1, usize::saturating_mul)
    }

    /// Adds each row's combination to `slots`.
    pub(super) fn add_combinations(&self, slots: &mut [u16], chunk: Chunk<'_>) {
        let mut stride = 1;
        for key in &self.0 {
            with_offsets!(&key.codes, codes => kernels::read(slots, codes, chunk, |slot, code| {
                slot.wrapping_add((code.as_usize() as u16).wrapping_mul(stride))
            }));
            if let Some(nulls) = &key.narrow.nulls {
                // The code of a NULL is 0 so far.
                let null = (key.size as u16 - 1) * stride;
                for (offset, slot) in slots.iter_mut().enumerate() {
                    let row = match chunk {
                        Chunk::From(start) => start + offset,
                        Chunk::At(rows) => rows[offset] as usize,
                    };
                    *slot += null * u16::from(nulls.is_null(row));
                }
            }
            stride *= key.size as u16;
        }
    }

    fn values(&self, mut combination: usize) -> impl Iterator<Item = KeyValue<'_>> {
        self.0.iter().map(move |key| {
            let code = combination % key.size;
            combination /= key.size;
            key.value(code)
        })
    }
}

/// One total of one group.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    rows: u64,
    value: i128,
}

impl Tally {
    pub(super) fn add(&mut self, reduce: Reduce, rows: i64, value: i128) {
        self.value = match reduce {
            _ if rows == 0 => return,
            _ if self.rows == 0 => value,
            Reduce::Sum => self.value + value,
            Reduce::Min => self.value.min(value),
            Reduce::Max => self.value.max(value),
        };
        self.rows += rows as u64;
    }
}

struct Group {
    key: Vec<Option<Value>>,
    tallies: Vec<Tally>,
}

/// The groups of the packs folded so far.
#[derive(Default)]
pub(super) struct Groups {
    groups: Vec<Group>,
    by_key: HashMap<Vec<u8>, usize>,
    encoded: Vec<u8>,
}

impl Groups {
    pub(super) fn len(&self) -> usize {
        self.groups.len()
    }

    /// The tallies of the group that a combination stands for.
    pub(super) fn tallies(&mut self, keys: &Keys, combination: usize, totals: usize) -> &mut [Tally] {
        self.encoded.clear();
        for value in keys.values(combination) {
            self.encoded.push(matches!(value, KeyValue::Null).into());
            match value {
                KeyValue::Null => {}
                KeyValue::Integer(value) => self.encoded.extend(value.to_le_bytes()),
                KeyValue::Bytes(bytes) => self.encoded.extend(bytes.len().to_le_bytes().iter().chain(bytes)),
            }
        }
        let position = self.by_key.get(&self.encoded).copied().unwrap_or_else(|| {
            let key = keys.values(combination).map(|value| match value {
                KeyValue::Null => None,
                KeyValue::Integer(value) => Some(Value::Integer(value)),
                KeyValue::Bytes(bytes) => Some(Value::Bytes(bytes.into())),
            });
            self.by_key.insert(self.encoded.clone(), self.groups.len());
            self.groups.push(Group { key: key.collect(), tallies: vec![Tally::default(); totals] });
            self.groups.len() - 1
        });
        &mut self.groups[position].tallies
    }

    /// The keys and partial states, a row for each group. There must be one at least.
    pub(super) fn into_states(self, program: &Program, schema: SchemaRef) -> Result<RecordBatch> {
        let column = |position: usize| -> Result<ArrayRef> {
            let data_type = schema.field(position).data_type();
            let cell = |group: &Group| match position.checked_sub(program.keys.len()) {
                None => typed(data_type, group.key[position].clone()),
                Some(state) => typed(data_type, state_value(program.states[state], &group.tallies)),
            };
            ScalarValue::iter_to_array(self.groups.iter().map(cell).collect::<Result<Vec<_>>>()?)
        };
        let columns = (0..schema.fields().len()).map(column).collect::<Result<_>>()?;
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}

fn state_value(state: State, tallies: &[Tally]) -> Option<Value> {
    Some(Value::Integer(match state {
        State::Count(total) => tallies[total].rows.into(),
        State::Value(total, _) if tallies[total].rows == 0 => return None,
        State::Value(total, each) => {
            tallies[total].value + i128::from(each) * i128::from(tallies[total].rows)
        }
    }))
}

fn typed(data_type: &DataType, value: Option<Value>) -> Result<ScalarValue> {
    let scalar = match (value, data_type) {
        (None, _) => return ScalarValue::try_new_null(data_type),
        (Some(Value::Integer(value)), _) => scalar(data_type, value),
        (Some(Value::Bytes(bytes)), DataType::BinaryView) => Some(ScalarValue::BinaryView(Some(bytes))),
        (Some(Value::Bytes(bytes)), _) => {
            String::from_utf8(bytes).ok().map(|text| ScalarValue::Utf8View(Some(text)))
        }
        (Some(Value::Float(_)), _) => None,
    };
    Ok(scalar
        .ok_or_else(|| Error::internal(format!("a fused aggregate made a value that is no {data_type}")))?)
}
