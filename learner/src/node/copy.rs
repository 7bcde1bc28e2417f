//! An operator's hold on copying: slowing it, pausing it, and having a table copied again.

use tideline_columnar::{HandleRange, TableId};

use super::Replica;
use crate::machine::CopyLimit;
use crate::{ReadError, Table};

impl Replica {
    /// Changes how fast regions are copied, until the next start. Returns the limit now in force.
    pub fn limit_copy(&self, change: impl FnOnce(&mut CopyLimit)) -> CopyLimit {
        let Some(shared) = &self.shared else { return CopyLimit::default() };
        let mut current = shared.copy_limit.lock();
        let before = *current;
        change(&mut current);
        let limit = *current;
        if limit != before {
            shared.mailbox.post(move |machine| machine.limit_copy(limit));
        }
        limit
    }

    /// Stops serving a table until each of its regions has sent a new snapshot. Returns how many there are.
    pub async fn resync(&self, table: &Table) -> Result<usize, ReadError> {
        let shared = self.shared.as_ref().filter(|_| table.replicated);
        let shared = shared.ok_or_else(|| ReadError::NotReplicated(table.qualified_name()))?;
        let ids = table.info.physical_ids();
        let distrust = shared.mailbox.ask(move |machine| {
            machine.request_checkpoint();
            let one = |id| machine.distrust(TableId(id), &HandleRange::all(), "a resync was asked for");
            ids.into_iter().map(one).sum()
        });
        distrust.await
    }
}
