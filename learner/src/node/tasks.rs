//! A replica's background work. If any of it fails or panics, all of it stops, and the first cause is kept.

use std::sync::{Arc, OnceLock};

use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Tasks {
    pub(super) runtime: Handle,
    tracker: TaskTracker,
    stop: CancellationToken,
    failure: Arc<OnceLock<Error>>,
}

impl Tasks {
    pub(super) fn new() -> Self {
        let (tracker, stop, failure) = Default::default();
        Self { runtime: Handle::current(), tracker, stop, failure }
    }

    /// Runs `task` until it ends or the replica stops.
    pub(super) fn spawn(&self, name: &'static str, task: impl Future<Output = Result<()>> + Send + 'static) {
        let stop = self.stop.clone();
        self.watch(
            name,
            self.runtime.spawn(async move { stop.run_until_cancelled(task).await.unwrap_or(Ok(())) }),
        );
    }

    /// Runs `task` on a thread. A long one must look at [`Self::is_stopping`].
    pub(super) fn spawn_blocking(
        &self,
        name: &'static str,
        task: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        self.watch(name, self.runtime.spawn_blocking(task));
    }

    fn watch(&self, name: &'static str, task: JoinHandle<Result<()>>) {
        let tasks = self.clone();
        let watcher = async move {
            if let Err(error) = task.await.unwrap_or(Err(Error::Crashed(name))) {
                tasks.failure.get_or_init(|| error);
                tasks.stop.cancel();
            }
        };
        self.tracker.spawn_on(watcher, &self.runtime);
    }

    pub(super) fn on_stop(&self, action: impl FnOnce() + Send + 'static) {
        let stop = self.stop.clone();
        self.runtime.spawn(async move {
            stop.cancelled().await;
            action();
        });
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Waits until the replica has been stopped and all its work has ended.
    pub(super) async fn stopped(&self) -> Result<()> {
        self.stop.cancelled().await;
        self.tracker.close();
        self.tracker.wait().await;
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}
