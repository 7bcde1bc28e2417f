//! Snapshot reads. A key whose lock may yet commit at or below the read's timestamp is reported as
//! locked, unless the client says how that transaction ended.

use bytes::Bytes;
use itertools::{Either, EitherOrBoth, Itertools};
use tideline_codec::mvcc::Write;
use tideline_proto::kvrpcpb::{Context, KeyError, KvPair, ScanRequest};
use tideline_proto::metapb::Region;

use super::{Result, commit_record, encode_bound, key_in, locked};
use crate::engine::{self, Cf, Data};

/// One region as it was when the read arrived.
pub struct Reader {
    pub region: Region,
    /// With the leader's memory locks among the others.
    pub data: Data,
    pub context: Context,
    pub read_ts: u64,
}

impl Reader {
    pub fn get(&self, raw_key: &Bytes) -> Result<Option<Bytes>> {
        let key = key_in(&self.region, raw_key)?;
        Ok(self.point(&key).map_err(|error| *error)?.map(Bytes::copy_from_slice))
    }

    /// The keys that exist or are locked.
    pub fn batch_get(&self, raw_keys: &[Bytes]) -> Result<Vec<KvPair>> {
        let keys = raw_keys.iter().map(|raw| key_in(&self.region, raw));
        keys.filter_map_ok(|key| pair(&key, self.point(&key), false)).collect()
    }

    /// Stops at the region's edge. Locked keys count towards the limit.
    pub fn scan(&self, request: &ScanRequest) -> Vec<KvPair> {
        let ScanRequest { reverse, key_only, .. } = *request;
        let (start, end) = (encode_bound(&request.start_key), encode_bound(&request.end_key));
        let (low, high) = if reverse { (end, start) } else { (start, end) };
        let [locks, writes] = [Cf::Lock, Cf::Write]
            .map(|cf| self.data[cf].range(&low, &high))
            .map(|pairs| if reverse { Either::Left(pairs.rev()) } else { Either::Right(pairs) });
        let in_order = |a: &[u8], b: &[u8]| if reverse { b.cmp(a) } else { a.cmp(b) };
        let keys = locks.merge_join_by(self.visible_writes(writes), |lock, write| in_order(lock.0, write.0));
        let pairs = keys.filter_map(|found| {
            let (key, lock, write) = match found {
                EitherOrBoth::Left((key, lock)) => (key, Some(lock), None),
                EitherOrBoth::Right((key, write)) => (key, None, Some(write)),
                EitherOrBoth::Both((key, lock), (_, write)) => (key, Some(lock), Some(write)),
            };
            let value = self.past_lock(key, lock, || self.data.value_of(key, &write?));
            pair(key, value, key_only)
        });
        pairs.take(request.limit as usize).collect()
    }

    /// Each key's newest put or delete at the read's timestamp, from records in either order.
    fn visible_writes<'a>(
        &self,
        records: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    ) -> impl Iterator<Item = (&'a [u8], Write<'a>)> {
        let candidates = records.filter_map(|(versioned, record)| {
            let (key, commit_ts) = engine::split_version(versioned);
            let write = (commit_ts <= self.read_ts).then(|| engine::stored_write(record));
            write.filter(engine::changes_value).map(|write| (key, commit_ts, write))
        });
        candidates.peekable().batching(|candidates| {
            let (key, mut newest_ts, mut newest) = candidates.next()?;
            while let Some((_, commit_ts, write)) = candidates.next_if(|next| next.0 == key) {
                if commit_ts > newest_ts {
                    (newest_ts, newest) = (commit_ts, write);
                }
            }
            Some((key, newest))
        })
    }

    fn point<'a>(&'a self, key: &'a [u8]) -> Found<'a> {
        self.past_lock(key, self.data[Cf::Lock].get(key), || self.data.value_at(key, self.read_ts))
    }

    fn past_lock<'a>(
        &'a self,
        key: &[u8],
        lock: Option<&'a [u8]>,
        committed: impl FnOnce() -> Option<&'a [u8]>,
    ) -> Found<'a> {
        match lock.map(engine::stored_lock).filter(|lock| lock.blocks(self.read_ts)) {
            Some(lock) if self.context.committed_locks.contains(&lock.start_ts) => {
                Ok(commit_record(&lock).and_then(|write| self.data.value_of(key, &write)))
            }
            Some(lock) if !self.context.resolved_locks.contains(&lock.start_ts) => {
                Err(Box::new(locked(key, &lock)))
            }
            Some(_) | None => Ok(committed()),
        }
    }
}

/// A key's value, its absence, or the lock that hides which.
type Found<'a> = std::result::Result<Option<&'a [u8]>, Box<KeyError>>;

fn pair(key: &[u8], found: Found, key_only: bool) -> Option<KvPair> {
    let (error, value) = match found {
        Ok(Some(_)) if key_only => (None, Bytes::new()),
        Ok(value) => (None, Bytes::copy_from_slice(value?)),
        Err(error) => (Some(*error), Bytes::new()),
    };
    Some(KvPair { error, key: engine::raw_key(key), value })
}
