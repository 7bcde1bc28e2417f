//! Turns a running answer into Flight messages that any client can read: plain types, and under 4 MiB each.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::writer::{DictionaryTracker, IpcDataGenerator, IpcWriteContext, IpcWriteOptions};
use arrow_flight::{FlightData, SchemaAsIpc};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::engine::Answer;
use crate::{Engine, Error, ErrorKind};

/// The most array bytes in a message of more than one row. Clients refuse 4 MiB by default.
const MAX_MESSAGE_BYTES: usize = 2 << 20;
/// How many messages are computed ahead of the client.
const MESSAGES_AHEAD: usize = 4;
/// How long a query, with its memory and its snapshot, waits for a client that has stopped reading.
const MAX_STALL: Duration = Duration::from_secs(300);

/// An encoded result. Dropping it cancels the query.
pub(super) type Messages = BoxStream<'static, Result<FlightData, Status>>;

/// The schema without view and dictionary types.
pub(super) fn plain_schema(schema: &Schema) -> SchemaRef {
    let fields: Vec<_> = schema.fields().iter().map(plain_field).collect();
    Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
}

fn plain_field(field: &FieldRef) -> Field {
    field.as_ref().clone().with_data_type(plain_type(field.data_type()))
}

fn plain_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        DataType::Dictionary(_, values) => plain_type(values),
        DataType::List(item) => DataType::List(plain_field(item).into()),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(plain_field).collect()),
        other => other.clone(),
    }
}

/// Starts computing the answer on the engine's threads. Returns the schema that the messages have.
pub(super) fn start(engine: &Engine, answer: Answer) -> (SchemaRef, Messages) {
    let schema = plain_schema(&answer.schema);
    let (sender, receiver) = mpsc::channel(MESSAGES_AHEAD);
    let mut encoded = encode(schema.clone(), answer.batches);
    let outcome = engine.spawn(async move {
        while let Some(message) = encoded.try_next().await? {
            sender.send_timeout(message, MAX_STALL).await.map_err(|_| {
                Error::new(ErrorKind::Deadline, format!("the result was not read for {MAX_STALL:?}"))
            })?;
        }
        Ok(())
    });
    // The stream ends well only if the task did: a panic must not look like the last row.
    let failure = stream::once(outcome).filter_map(|outcome| async { outcome.err().map(|e| Err(e.into())) });
    let messages = ReceiverStream::new(receiver).map(Ok).chain(failure).boxed();
    match answer.deadline {
        Some(deadline) => (schema, until(deadline, messages)),
        None => (schema, messages),
    }
}

/// Fails at `deadline`. The network's threads keep this time, since the engine's may all be busy.
fn until(deadline: Instant, messages: Messages) -> Messages {
    let next = move |mut messages: Messages| async move {
        match tokio::time::timeout_at(deadline.into(), messages.try_next()).await {
            Ok(Ok(None)) => Ok(None),
            Ok(Ok(Some(message))) if Instant::now() < deadline => Ok(Some((message, messages))),
            Ok(Err(status)) => Err(status),
            Ok(Ok(Some(_))) | Err(_) => {
                Err(Error::new(ErrorKind::Deadline, "the query ran past max_execution_time").into())
            }
        }
    };
    stream::try_unfold(messages, next).boxed()
}

fn encode(
    schema: SchemaRef,
    batches: BoxStream<'static, Result<RecordBatch, Error>>,
) -> BoxStream<'static, Result<FlightData, Error>> {
    let (options, mut context) = (IpcWriteOptions::default(), IpcWriteContext::default());
    // Each message starts with as much room as the last had, and is not copied as it grows.
    context.set_reserve_scratch(true);
    let first = FlightData::from(SchemaAsIpc::new(&schema, &options));
    let pieces = batches.map(move |batch| {
        let mut pieces = Vec::new();
        split(plain_batch(&schema, &batch?)?, &mut pieces)?;
        Ok::<_, Error>(stream::iter(pieces).map(Ok::<_, Error>))
    });
    let messages = pieces.try_flatten().map(move |piece| {
        let no_dictionaries = &mut DictionaryTracker::new(false);
        Ok(IpcDataGenerator::default().encode(&piece?, no_dictionaries, &options, &mut context)?.1.into())
    });
    stream::iter([Ok(first)]).chain(messages).boxed()
}

/// What `cast` does, with a quicker way for the short strings that views hold themselves.
fn plain_column(column: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    const INLINE_BYTES: usize = 12;
    let Some(texts) = column.as_string_view_opt() else { return cast(column, to) };
    let total: usize = texts.lengths().map(|length| length as usize).sum();
    if i32::try_from(total).is_err() {
        return cast(column, to);
    }
    let (mut bytes, mut offsets, mut end) = (vec![0; total + INLINE_BYTES], vec![0; texts.len() + 1], 0);
    for ((row, view), offset) in texts.views().iter().enumerate().zip(&mut offsets[1..]) {
        match *view as u32 as usize {
            ..=INLINE_BYTES => bytes[end..end + INLINE_BYTES].copy_from_slice(&view.to_le_bytes()[4..]),
            length => bytes[end..end + length].copy_from_slice(texts.value(row).as_bytes()),
        }
        end += *view as u32 as usize;
        *offset = end as i32;
    }
    bytes.truncate(total);
    Ok(Arc::new(StringArray::try_new(
        OffsetBuffer::new(offsets.into()),
        bytes.into(),
        texts.nulls().cloned(),
    )?))
}

fn plain_batch(schema: &SchemaRef, batch: &RecordBatch) -> Result<RecordBatch, Error> {
    let columns = batch
        .columns()
        .iter()
        .zip(schema.fields())
        .map(|(column, field)| plain_column(column, field.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_, _>>()?, &options)?)
}

/// Halves by measured size, since rows may differ in length.
fn split(batch: RecordBatch, pieces: &mut Vec<RecordBatch>) -> Result<(), Error> {
    let sizes = batch.columns().iter().map(|column| column.to_data().get_slice_memory_size());
    let rows = batch.num_rows();
    if rows <= 1 || sizes.sum::<Result<usize, _>>()? <= MAX_MESSAGE_BYTES {
        pieces.extend(Some(batch).filter(|_| rows > 0));
        return Ok(());
    }
    split(batch.slice(0, rows / 2), pieces)?;
    split(batch.slice(rows / 2, rows - rows / 2), pieces)
}

#[cfg(test)]
mod tests {
    use arrow::array::StringViewArray;
    use arrow_flight::utils::flight_data_to_batches;
    use prost::Message;

    use super::*;

    #[tokio::test]
    async fn a_result_that_never_ends_fails_at_its_deadline() {
        let mut messages = until(Instant::now(), stream::pending().boxed());
        assert_eq!(messages.try_next().await.unwrap_err().code(), tonic::Code::DeadlineExceeded);
    }

    #[tokio::test]
    async fn uneven_rows_arrive_plain_and_in_small_messages() {
        let texts: Vec<_> = (0..5000).map(|row| "x".repeat(if row < 12 { 1 << 20 } else { 3 })).collect();
        let column: ArrayRef = Arc::new(StringViewArray::from_iter_values(&texts));
        let batch = RecordBatch::try_from_iter([("text", column)]).unwrap();
        let messages = encode(plain_schema(&batch.schema()), stream::iter([Ok(batch)]).boxed());
        let messages: Vec<_> = messages.try_collect().await.unwrap();
        assert!(messages.iter().all(|message| message.encoded_len() < 4 << 20));
        let batches = flight_data_to_batches(&messages).unwrap();
        let received = batches.iter().flat_map(|batch| batch.column(0).as_string::<i32>().iter().flatten());
        assert!(received.eq(texts.iter().map(String::as_str)));
    }
}
