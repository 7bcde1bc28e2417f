//! The machine's own thread, and the shell that carries out its effects.
//!
//! Everything reaches the machine as a job in one queue. The thread runs the jobs that have gathered, then
//! drives once, which is what batches the appends of many regions into one sync. Scans run elsewhere, so
//! they cannot starve it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use tideline_cluster::Kv;
use tideline_columnar::View;
use tideline_proto::raft_serverpb::RaftMessage;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

use super::tasks::Tasks;
use super::transport::Transport;
use crate::disk::{DiskCondition, DiskUsage, Space};
use crate::machine::{APPLY_BYTES_PER_DRIVE, Checkpoint, Effect, Machine, Read, ReadId};
use crate::schema::Schemas;
use crate::{Error, ReadError, Result};

/// The machine is driven at least once in this many jobs.
const MAX_JOBS_PER_DRIVE: usize = 1024;
/// And once in this many bytes of messages. It is less than a drive applies, so a backlog shrinks while apply can
/// run. It also keeps the log's batches small, each of which is unpacked whole to read any entry.
const MAX_MESSAGE_BYTES_PER_DRIVE: usize = APPLY_BYTES_PER_DRIVE / 2;
/// Calls to the cluster about locks and silent regions. More wait their turn.
const MAX_INQUIRIES: usize = 64;
const SCHEMA_PAUSE: Duration = Duration::from_millis(5);
const SCHEMA_RETRY: Duration = Duration::from_secs(1);
/// How long the machine may be late with an answer before its disk is blamed.
const PATIENCE: Duration = Duration::from_secs(6);

type Job = Box<dyn FnOnce(&mut Driver) -> Result<()> + Send>;

/// The way to the machine. Its queue is bounded by its senders: each waits for its job, or holds a permit.
#[derive(Clone)]
pub(super) struct Mailbox {
    jobs: Sender<Job>,
    space: Arc<Space>,
    disk: watch::Receiver<DiskUsage>,
}

pub(super) struct Driver {
    machine: Machine,
    started: Instant,
    mailbox: Mailbox,
    readers: HashMap<ReadId, oneshot::Sender<Result<View, ReadError>>>,
    transport: Transport,
    kv: Kv,
    schemas: Arc<Schemas>,
    tasks: Tasks,
    inquiries: Arc<Semaphore>,
    /// The room that messages took in the queue. It is given back once they are stored and apply keeps up.
    rooms: Vec<OwnedSemaphorePermit>,
    /// The size of the messages taken since the last drive.
    undriven_bytes: usize,
}

fn stopped() -> ReadError {
    ReadError::Unavailable("the replica is shutting down".into())
}

impl Mailbox {
    fn send(&self, job: impl FnOnce(&mut Driver) -> Result<()> + Send + 'static) {
        // Once the thread has stopped, dropping the job tells whoever waits for it.
        let _ = self.jobs.send(Box::new(job));
    }

    pub(super) fn post(&self, job: impl FnOnce(&mut Machine) + Send + 'static) {
        self.send(|driver| {
            job(&mut driver.machine);
            Ok(())
        });
    }

    pub(super) async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Machine) -> T + Send + 'static,
    ) -> Result<T, ReadError> {
        let (done, result) = oneshot::channel();
        self.post(|machine| drop(done.send(job(machine))));
        result.await.map_err(|_| stopped())
    }

    /// As [`Self::call`], for a caller that cannot wait for a disk that is full or hangs.
    pub(super) async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Machine) -> T + Send + 'static,
    ) -> Result<T, ReadError> {
        self.unless_stalled(Instant::now(), self.call(job)).await
    }

    async fn unless_stalled<T>(
        &self,
        due: Instant,
        answer: impl Future<Output = Result<T, ReadError>>,
    ) -> Result<T, ReadError> {
        if self.space.stall().is_none()
            && let Ok(answer) = tokio::time::timeout_at((due + PATIENCE).into(), answer).await
        {
            return answer;
        }
        let complaint = self.space.stall().and_then(DiskCondition::complaint);
        Err(ReadError::Unavailable(complaint.unwrap_or("the replica is overloaded").into()))
    }

    pub(super) fn deliver(&self, messages: Vec<RaftMessage>, room: OwnedSemaphorePermit) {
        self.send(|driver| {
            for rejected in messages.into_iter().filter_map(|message| driver.machine.receive(message).err()) {
                tracing::warn!("dropped a message for {rejected}");
            }
            driver.undriven_bytes += room.num_permits();
            driver.rooms.push(room);
            Ok(())
        });
    }

    /// Takes `read` to the gate, with `deadline` in place of its own.
    pub(super) async fn read(&self, read: Read, deadline: Instant) -> Result<View, ReadError> {
        let mut answer = self.unless_stalled(deadline, self.take_to_gate(read, deadline)).await;
        if let Err(ReadError::Timeout { reason, .. }) = &mut answer
            && let Some(complaint) = self.disk.borrow().condition.complaint()
        {
            *reason = format!("{complaint}; {reason}");
        }
        answer
    }

    async fn take_to_gate(&self, read: Read, deadline: Instant) -> Result<View, ReadError> {
        let (reader, answer) = oneshot::channel();
        self.send(move |driver| {
            let deadline = deadline.saturating_duration_since(driver.started);
            driver.readers.insert(driver.machine.read(Read { deadline, ..read }), reader);
            Ok(())
        });
        answer.await.map_err(|_| stopped())?
    }
}

impl Driver {
    pub(super) fn spawn(
        machine: Machine,
        store_id: u64,
        kv: Kv,
        schemas: Arc<Schemas>,
        space: Arc<Space>,
        disk: watch::Receiver<DiskUsage>,
        tasks: &Tasks,
    ) -> Mailbox {
        let (sender, jobs) = crossbeam_channel::unbounded();
        let mailbox = Mailbox { jobs: sender, space, disk };
        let driver = Self {
            machine,
            started: Instant::now(),
            mailbox: mailbox.clone(),
            readers: HashMap::new(),
            transport: Transport::new(store_id, kv.clone(), tasks.clone()),
            kv,
            schemas,
            tasks: tasks.clone(),
            inquiries: Arc::new(Semaphore::new(MAX_INQUIRIES)),
            rooms: Vec::new(),
            undriven_bytes: 0,
        };
        let alarm = mailbox.clone();
        tasks.on_stop(move || alarm.post(|_| ()));
        tasks.spawn_blocking("the Raft thread", move || driver.run(&jobs));
        mailbox
    }

    fn run(mut self, jobs: &Receiver<Job>) -> Result<()> {
        while !self.tasks.is_stopping() {
            self.machine.set_time(self.started.elapsed());
            let wake_at = self.started + self.mailbox.space.timing(|| self.machine.drive())?;
            self.machine.measure(self.started.elapsed(), self.kv.pd().time().now);
            if !self.machine.is_backlogged() {
                self.rooms.clear();
            }
            self.carry_out_effects();
            let first = jobs.recv_deadline(wake_at).ok();
            self.machine.set_time(self.started.elapsed());
            self.undriven_bytes = 0;
            for job in first.into_iter().chain(jobs.try_iter()).take(MAX_JOBS_PER_DRIVE) {
                job(&mut self)?;
                if self.undriven_bytes >= MAX_MESSAGE_BYTES_PER_DRIVE {
                    break;
                }
            }
            // A reader's request need not wait for the sync of other regions' appends.
            self.carry_out_effects();
        }
        Ok(())
    }

    fn carry_out_effects(&mut self) {
        for effect in self.machine.take_effects() {
            let (kv, mailbox) = (self.kv.clone(), self.mailbox.clone());
            match effect {
                Effect::Send(message) => self.transport.queue(*message),
                Effect::Answer(id, answer) => {
                    drop(self.readers.remove(&id).map(|reader| reader.send(answer)))
                }
                Effect::Resolve { region, blocker, read_ts } => self.inquire(async move {
                    let start_ts = blocker.start_ts;
                    let failed = |error: &_| tracing::warn!("cannot resolve transaction {start_ts}: {error}");
                    let fate = kv.resolve(&blocker, read_ts).await.inspect_err(failed).ok();
                    mailbox.post(move |machine| machine.resolved(region, start_ts, read_ts, fate));
                }),
                Effect::AskPd(id) => self.inquire(async move {
                    if let Ok(Some(region)) = kv.pd().region(id).await {
                        mailbox.post(move |machine| machine.reported(&region));
                    }
                }),
                Effect::ConfirmSchema => self.confirm_schema(),
                Effect::Checkpoint(checkpoint) => self.write(checkpoint),
            }
        }
        self.transport.flush();
    }

    fn inquire(&self, inquiry: impl Future<Output = ()> + Send + 'static) {
        let inquiries = self.inquiries.clone();
        self.tasks.spawn("a call to the cluster", async move {
            let _turn = inquiries.acquire().await;
            inquiry.await;
            Ok(())
        });
    }

    fn confirm_schema(&self) {
        let (schemas, mailbox) = (self.schemas.clone(), self.mailbox.clone());
        self.tasks.spawn("the schema check", async move {
            // A row from the future stays unconfirmed, and must not make this a busy loop.
            tokio::time::sleep(SCHEMA_PAUSE).await;
            while let Err(error) = schemas.refresh().await {
                tracing::warn!("rows wait for the schema, which cannot be read: {error}");
                tokio::time::sleep(SCHEMA_RETRY).await;
            }
            mailbox.post(Machine::schema_confirmed);
            Ok(())
        });
    }

    fn write(&self, mut checkpoint: Box<Checkpoint>) {
        let mailbox = self.mailbox.clone();
        self.tasks.spawn_blocking("a checkpoint", move || {
            mailbox.space.persist(|| checkpoint.write())?;
            mailbox.send(|driver| driver.mailbox.space.timing(|| driver.machine.checkpointed(*checkpoint)));
            Ok::<_, Error>(())
        });
    }
}
