//! A learner whose effects are carried out at once, and whose clock moves only when told to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tideline_cluster::{Blocker, IssuedTs};
use tideline_codec::read_index;
use tideline_codec::schema::{ColumnInfo, FieldType, TableInfo, TypeCode};
use tideline_columnar::scan::{ColumnRead, ScanSpec};
use tideline_columnar::{ColumnId, HandleRange, TableId, View};
use tideline_learner::disk::DataDir;
use tideline_learner::machine::{Disks, Effect, Machine, Read, ReadId, Settings};
use tideline_learner::snapshot::{Offer, Spool};
use tideline_learner::{Layouts, ReadError, Rejected};
use tideline_proto::eraftpb::{Entry, Message, MessageType};
use tideline_proto::raft_serverpb::{ExtraMessageType, RaftMessage, SnapshotChunk};
use tideline_safets::{RegionId, Timestamp};

pub const DEADLINE: Duration = Duration::from_secs(10);
/// The recordings give a longer text by its length and hash.
const LONGEST_PLAIN_TEXT: usize = 4096;

/// The table of the recordings, under any id.
pub fn table(id: i64) -> TableInfo {
    let columns = [
        ("id", FieldType::new(TypeCode::BIGINT)),
        ("qty", FieldType::new(TypeCode::BIGINT)),
        ("name", FieldType::new(TypeCode::VARCHAR).sized(64, 0)),
        ("price", FieldType::new(TypeCode::DECIMAL).sized(12, 2)),
        ("ts", FieldType::new(TypeCode::DATETIME).sized(26, 6)),
        ("score", FieldType::new(TypeCode::DOUBLE)),
        ("note", FieldType::new(TypeCode::TEXT)),
    ];
    let columns = (1..).zip(columns).map(|(id, (name, kind))| ColumnInfo::new(id, name, kind));
    TableInfo::new(id, "t", columns.collect(), &[0])
}

pub struct Learner {
    pub machine: Machine,
    pub layouts: Arc<Layouts>,
    pub sent: Vec<RaftMessage>,
    pub blockers: Vec<(RegionId, Blocker, IssuedTs)>,
    pub wants_schema: bool,
    answers: BTreeMap<ReadId, Result<View, ReadError>>,
    now: Duration,
    settings: Settings,
    pub disks: Disks,
    dir: TempDir,
}

impl Learner {
    pub fn new(store_id: u64, tables: &[TableInfo]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let disks = DataDir::lock(dir.path()).unwrap().open().unwrap();
        let layouts = Arc::<Layouts>::default();
        tables.iter().for_each(|table| layouts.learn(table));
        let columnar = tideline_columnar::Config { pack_rows: 256, segment_rows: 1024, ..Default::default() };
        Self::open(Settings { store_id, nonce: 1, delta_bytes: 1 << 20, columnar }, disks, layouts, dir)
    }

    pub fn open(settings: Settings, disks: Disks, layouts: Arc<Layouts>, dir: TempDir) -> Self {
        let mut learner = Self {
            machine: Machine::open(settings.clone(), disks.clone(), layouts.clone()).unwrap(),
            layouts,
            sent: Vec::new(),
            blockers: Vec::new(),
            wants_schema: false,
            answers: BTreeMap::new(),
            now: Duration::ZERO,
            settings,
            disks,
            dir,
        };
        learner.settle();
        learner
    }

    /// Forgets everything that is not on disk, then replays.
    pub fn restart(self) -> Self {
        let Self { machine, layouts, mut settings, disks, dir, answers, .. } = self;
        drop((machine, answers));
        settings.nonce += 1;
        Self::open(settings, disks, layouts, dir)
    }

    /// Compacts, with all history kept, and checkpoints.
    pub fn save(&mut self) {
        self.machine.request_checkpoint();
        self.settle();
        while self.machine.columns().compact(&|_| Timestamp::ZERO).unwrap() {}
        self.machine.request_checkpoint();
        self.settle();
    }

    /// Drives until there is nothing left to do at this time.
    pub fn settle(&mut self) {
        loop {
            let wake_at = self.machine.drive().unwrap();
            let effects = self.machine.take_effects();
            if effects.is_empty() && wake_at > self.now {
                return;
            }
            for effect in effects {
                match effect {
                    Effect::Send(message) => self.sent.push(harmless(*message)),
                    Effect::Answer(id, answer) => assert!(self.answers.insert(id, answer).is_none()),
                    Effect::Resolve { region, blocker, read_ts } => {
                        self.blockers.push((region, blocker, read_ts))
                    }
                    Effect::ConfirmSchema => self.wants_schema = true,
                    Effect::AskPd(_) => {}
                    Effect::Checkpoint(mut checkpoint) => {
                        checkpoint.write().unwrap();
                        self.machine.checkpointed(*checkpoint).unwrap();
                    }
                }
            }
        }
    }

    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        self.machine.set_time(self.now);
        self.settle();
    }

    pub fn receive(&mut self, message: RaftMessage) -> Result<(), Rejected> {
        let outcome = self.machine.receive(message);
        self.settle();
        outcome
    }

    pub fn receive_snapshot(&mut self, chunks: &[SnapshotChunk]) -> Result<(), Rejected> {
        let offer = Offer::new(chunks[0].message.clone().unwrap_or_default())?;
        let outcome = self.machine.consider_snapshot(&offer).and_then(|()| {
            let mut spool = Spool::new(offer, self.dir.path());
            chunks[1..].iter().try_for_each(|chunk| spool.write(&chunk.data))?;
            let staged = spool.stage(&self.machine.stores(), Timestamp::ZERO)?;
            self.machine.install(staged)
        });
        if let Err(failure) = &outcome {
            self.machine.snapshot_failed(failure);
        }
        self.settle();
        outcome
    }

    pub fn start_read(&mut self, table: i64, read_ts: u64) -> ReadId {
        let (read_ts, deadline) = (IssuedTs::vouch_for(Timestamp(read_ts)), self.now + DEADLINE);
        let id =
            self.machine.read(Read { table: TableId(table), handles: HandleRange::all(), read_ts, deadline });
        self.settle();
        id
    }

    pub fn answer(&mut self, id: ReadId) -> Option<Result<View, ReadError>> {
        self.answers.remove(&id)
    }

    /// Takes the ReadIndex requests with a timestamp that have been sent.
    pub fn read_index_requests(&mut self) -> Vec<(RaftMessage, read_index::Request)> {
        let parse = |envelope: RaftMessage| {
            let message = envelope
                .message
                .as_ref()
                .filter(|message| message.msg_type() == MessageType::MsgReadIndex)?;
            let request = read_index::Request::parse(&message.entries[0].data).unwrap();
            request.read.is_some().then_some((envelope, request))
        };
        std::mem::take(&mut self.sent).into_iter().filter_map(parse).collect()
    }
}

/// A leader's reply to a ReadIndex request.
pub fn read_index_reply(
    request: &RaftMessage,
    reply: &read_index::Reply,
    index: u64,
    term: u64,
) -> RaftMessage {
    let entries = vec![Entry { data: reply.encode().into(), ..Entry::default() }];
    let message = Message {
        msg_type: MessageType::MsgReadIndexResp.into(),
        index,
        term,
        entries,
        ..Message::default()
    };
    RaftMessage {
        from_peer: request.to_peer,
        to_peer: request.from_peer,
        message: Some(message),
        ..request.clone()
    }
}

/// Holds a message of ours to what TiKV needs of it, and to what would crash it.
pub fn harmless(envelope: RaftMessage) -> RaftMessage {
    use {ExtraMessageType::*, MessageType::*};
    let (from, to) = (envelope.from_peer.unwrap(), envelope.to_peer.unwrap());
    assert!(envelope.region_epoch.is_some() && !envelope.is_tombstone, "{envelope:?}");
    match (&envelope.message, &envelope.extra_msg) {
        (Some(message), None) => {
            assert_eq!((message.from, message.to), (from.id, to.id));
            match message.msg_type() {
                MsgAppendResponse | MsgHeartbeatResponse => {}
                MsgReadIndex => assert!(
                    message.term == 0 && message.entries.len() == 1 && message.entries[0].data.len() >= 16
                ),
                other => panic!("a learner sent {other:?}"),
            }
        }
        (None, Some(extra)) => assert!(matches!(
            extra.r#type(),
            MsgRegionWakeUp | MsgCheckStalePeer | MsgHibernateResponse | MsgSnapGenPrecheckResponse
        )),
        _ => panic!("{envelope:?}"),
    }
    envelope
}

/// The rows of a view in handle order, written as in the recordings' truth files.
pub fn rows(view: &View, table: &TableInfo, read_ts: u64) -> Vec<Value> {
    let read = |column: &ColumnInfo| {
        ColumnRead::new(ColumnId(column.id), column.shown_type().unwrap(), column.fill().unwrap())
    };
    let columns = table.columns.iter().map(read).collect();
    let scan = view
        .scan(ScanSpec {
            read_ts: Timestamp(read_ts),
            range: HandleRange::all(),
            columns,
            filter: Vec::new(),
        })
        .unwrap();
    let mut rows = Vec::new();
    while let Some(pack) = scan.pull(&[]).unwrap() {
        let arrays: Vec<_> = (0..table.columns.len()).map(|column| pack.array(column).unwrap()).collect();
        rows.extend(
            (0..pack.selected()).map(|row| arrays.iter().map(|array| cell(array, row)).collect::<Value>()),
        );
    }
    rows.sort_by_key(|row| row[0].as_i64());
    rows
}

fn cell(array: &dyn Array, row: usize) -> Value {
    let options = FormatOptions::new().with_timestamp_format(Some("%Y-%m-%d %H:%M:%S%.6f"));
    let text = || ArrayFormatter::try_new(array, &options).unwrap().value(row).to_string();
    match array.data_type() {
        _ if array.is_null(row) => Value::Null,
        DataType::Int64 | DataType::Float64 => serde_json::from_str(&text()).unwrap(),
        DataType::Utf8View if array.as_string_view().value(row).len() > LONGEST_PLAIN_TEXT => {
            let text = array.as_string_view().value(row);
            json!({"bytes": text.len(), "sha256": hex::encode(Sha256::digest(text))})
        }
        _ => text().into(),
    }
}
