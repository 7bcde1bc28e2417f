//! Which records no read at or above a safe point needs.
//!
//! Of a key's records at or below the safe point, only the newest put or delete matters. A put stays. A
//! delete goes too, along with all that it hides.

use tideline_codec::mvcc::WriteKind;

use super::{Cf, Data, changes_value, split_version, stored_write, version};

impl Data {
    /// The keys of the spent write records, in key order. Remove the last first, so that a delete outlasts
    /// what it hides.
    pub fn garbage(&self, safe_point: u64) -> Vec<Vec<u8>> {
        let (mut garbage, mut decided) = (Vec::new(), &[][..]);
        for (versioned, record) in self[Cf::Write].iter() {
            let (key, commit_ts) = split_version(versioned);
            if commit_ts > safe_point {
                continue;
            }
            let write = stored_write(record);
            let is_boundary = changes_value(&write) && std::mem::replace(&mut decided, key) != key;
            if !is_boundary || write.kind == WriteKind::Delete {
                garbage.push(versioned.to_vec());
            }
        }
        garbage
    }

    /// Removes a write record, and its long value.
    pub fn forget(&mut self, versioned: &[u8]) {
        let Some(record) = self[Cf::Write].get(versioned) else { return };
        let value = version(split_version(versioned).0, stored_write(record).start_ts);
        self[Cf::Default].delete(&value);
        self[Cf::Write].delete(versioned);
    }
}

#[cfg(test)]
mod tests {
    use tideline_codec::key;
    use tideline_codec::mvcc::Write;

    use super::*;

    #[test]
    fn a_boundary_put_stays_and_a_boundary_delete_goes_with_what_it_hides() {
        use WriteKind::{Delete, Lock, Put, Rollback};
        let mut data = Data::default();
        let keys = [b"a", b"b"].map(|raw| key::encode(raw));
        let histories = [[Put, Put, Lock, Put], [Put, Delete, Rollback, Put]];
        for (key, history) in keys.iter().zip(histories) {
            for (commit_ts, kind) in [10, 20, 30, 40].into_iter().zip(history) {
                data[Cf::Write]
                    .put(&version(key, commit_ts), &Write::new(kind, commit_ts - 1, None).encode());
                if kind == Put {
                    data[Cf::Default].put(&version(key, commit_ts - 1), &[commit_ts as u8]);
                }
            }
        }
        data.garbage(30).iter().rev().for_each(|versioned| data.forget(versioned));
        let left = |cf: Cf| Vec::from_iter(data[cf].iter().map(|(versioned, _)| split_version(versioned).1));
        assert_eq!((left(Cf::Write), left(Cf::Default)), (vec![40, 20, 40], vec![39, 19, 39]));
        assert_eq!(keys.each_ref().map(|key| data.value_at(key, 30)), [Some(&[20][..]), None]);
    }
}
