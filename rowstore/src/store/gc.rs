//! A store's own GC. As in TiKV, it follows PD's safe point and goes around the Raft log.

use std::sync::Arc;
use std::time::Duration;

use super::Store;
use crate::engine::split_version;

const POLL: Duration = Duration::from_secs(1);
/// The records removed in one turn of the store's lock.
const BATCH_RECORDS: usize = 1024;

impl Store {
    pub(super) async fn keep_collecting(self: Arc<Self>) {
        let mut collected = 0;
        loop {
            tokio::time::sleep(POLL).await;
            let (store, safe_point) = (self.clone(), self.pd.gc_safe_point());
            if std::mem::replace(&mut collected, safe_point) < safe_point {
                _ = tokio::task::spawn_blocking(move || store.collect(safe_point)).await;
            }
        }
    }

    fn collect(self: &Arc<Self>, safe_point: u64) {
        let mut views = Vec::new();
        self.lock().node().edit_range(&[], &[], |_, data| views.push(data.clone()));
        for garbage in views.into_iter().map(|view| view.garbage(safe_point)) {
            for batch in garbage.rchunks(BATCH_RECORDS) {
                let (first, last) = (split_version(&batch[0]).0, &batch[batch.len() - 1]);
                self.lock().node().edit_range(first, last, |_, data| {
                    batch.iter().for_each(|versioned| data.forget(versioned));
                });
            }
        }
    }
}
