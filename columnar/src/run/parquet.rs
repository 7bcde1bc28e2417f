//! A run as a Parquet file: a row group for each pack, with `handle`, `begin_ts` and `end_ts`
//! before the table's columns.
//!
//! The footer carries our pack statistics and a checksum of every column chunk, and the manifest a
//! checksum of the footer. So no byte reaches the Parquet decoder unchecked.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use bytes::{Buf, Bytes};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, Encoding};
use parquet::errors::ParquetError;
use parquet::file::metadata::{KeyValue, ParquetMetaDataReader};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::{ChunkReader, Length};
use serde::{Deserialize, Serialize};

use super::KeyColumn;
use super::index::{Index, PackData, PackInfo};
use crate::cache::Weigh;
use crate::context::Context;
use crate::files::owned::{Extent, FORMAT, FileId, NewFile, OwnedFile};
use crate::versions::Types;
use crate::{ColumnId, Error, Result};

pub(crate) const EXTENSION: &str = "parquet";
const FORMAT_KEY: &str = "tideline.format";
const INDEX_KEY: &str = "tideline.index";
/// A string column whose dictionary outgrows this is written plainly for the rest of the pack.
const DICTIONARY_BYTES: usize = 16 << 10;
/// A page is encoded and compressed while it is still in the processor's cache.
const PAGE_BYTES: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
struct StoredIndex {
    columns: Vec<ColumnId>,
    packs: Vec<PackInfo>,
    /// For each pack, of each column chunk.
    checksums: Vec<Vec<u32>>,
}

/// Writes a run a pack at a time.
pub(crate) struct ParquetWriter {
    file: NewFile,
    encoder: ArrowWriter<Vec<u8>>,
    schema: SchemaRef,
    pub types: Types,
    checksums: Vec<Vec<u32>>,
}

impl ParquetWriter {
    pub fn create(context: &Context, id: FileId, types: Types) -> Result<ParquetWriter> {
        let keys = [
            Field::new("handle", DataType::Binary, false),
            Field::new("begin_ts", DataType::UInt64, false),
            Field::new("end_ts", DataType::UInt64, true),
        ];
        let columns = types.iter().map(|(id, stored)| Field::new(format!("c{id}"), stored.clone(), true));
        let schema = Arc::new(Schema::new(Vec::from_iter(keys.into_iter().chain(columns))));
        Ok(ParquetWriter {
            file: NewFile::create(&context.files, id.name(EXTENSION))?,
            encoder: ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties(&schema)))?,
            schema,
            types,
            checksums: Vec::new(),
        })
    }

    pub fn push(&mut self, pack: &PackData) -> Result<()> {
        let keys = KeyColumn::ALL.map(|column| pack.key_column(column));
        let columns = self.types.iter().map(|(id, stored)| pack.versions.column(id, stored).values);
        self.encoder
            .write(&RecordBatch::try_new(self.schema.clone(), keys.into_iter().chain(columns).collect())?)?;
        self.encoder.flush()?;
        self.encoder.sync().map_err(ParquetError::from)?;

        let start = self.file.append(self.encoder.inner())?;
        let chunks = self.encoder.flushed_row_groups()[self.checksums.len()].columns().iter();
        let checksum = |(offset, len): (u64, u64)| {
            crc32fast::hash(&self.encoder.inner()[(offset - start) as usize..][..len as usize])
        };
        self.checksums.push(chunks.map(|chunk| checksum(chunk.byte_range())).collect());
        self.encoder.inner_mut().clear();
        Ok(())
    }

    /// Writes the footer and syncs.
    pub fn finish(mut self, packs: Vec<PackInfo>) -> Result<RunFile> {
        let index =
            StoredIndex { columns: self.types.0.into_keys().collect(), packs, checksums: self.checksums };
        self.encoder.append_key_value_metadata(KeyValue::new(FORMAT_KEY.into(), FORMAT.to_string()));
        self.encoder
            .append_key_value_metadata(KeyValue::new(INDEX_KEY.into(), serde_json::to_string(&index)?));
        let (file, footer) = self.file.finish(&self.encoder.into_inner()?)?;
        Ok(RunFile::new(file, footer))
    }
}

/// Encodings that are cheap to write, since the initial copy writes every row.
fn properties(schema: &Schema) -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::LZ4_RAW)
        .set_dictionary_enabled(false)
        .set_dictionary_page_size_limit(DICTIONARY_BYTES)
        .set_data_page_size_limit(PAGE_BYTES)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true);
    for field in schema.fields() {
        let path = field.name().as_str().into();
        properties = match field.data_type() {
            DataType::Binary if field.is_nullable() => properties.set_column_dictionary_enabled(path, true),
            DataType::Int64 | DataType::UInt64 | DataType::Decimal128(..=18, _) => {
                properties.set_column_encoding(path, Encoding::DELTA_BINARY_PACKED)
            }
            _ => properties,
        };
    }
    properties.build()
}

/// A run's file.
pub(crate) struct RunFile {
    pub file: Arc<OwnedFile>,
    pub footer: Extent,
}

/// Where a file's column chunks are, and their checksums.
pub(crate) struct Footer {
    metadata: ArrowReaderMetadata,
    /// The same, for reading strings as dictionaries.
    coded: ArrowReaderMetadata,
    checksums: Vec<Vec<u32>>,
    bytes: usize,
}

impl Weigh for Footer {
    fn weight_bytes(&self) -> usize {
        self.bytes
    }
}

impl RunFile {
    pub fn new(file: Arc<OwnedFile>, footer: Extent) -> RunFile {
        RunFile { file, footer }
    }

    pub fn read_footer(&self) -> Result<(Index, Footer)> {
        let parsed = ParquetMetaDataReader::new().parse_and_finish(&self.file.read(self.footer)?);
        let metadata = parsed
            .and_then(|metadata| ArrowReaderMetadata::try_new(Arc::new(metadata), Default::default()))
            .map_err(|error| self.file.damage(error))?;
        let entry = |key| {
            let entries = metadata.metadata().file_metadata().key_value_metadata();
            let value =
                entries.and_then(|entries| entries.iter().find(|entry| entry.key == key)?.value.as_deref());
            value.ok_or_else(|| self.file.damage(format!("its footer lacks {key}")))
        };
        self.file.check_format(entry(FORMAT_KEY)?.parse().map_err(|error| self.file.damage(error))?)?;
        let StoredIndex { columns, packs, checksums } =
            serde_json::from_str(entry(INDEX_KEY)?).map_err(|error| self.file.damage(error))?;
        let stored = metadata
            .schema()
            .fields()
            .iter()
            .skip(KeyColumn::ALL.len())
            .map(|field| field.data_type().clone());
        let index = Index::new(Types(columns.into_iter().zip(stored).collect()), packs);
        let coded = as_dictionaries(&metadata)?;
        Ok((index, Footer { bytes: metadata.metadata().memory_size(), metadata, coded, checksums }))
    }

    /// Reads, checks and decodes one column of one pack. If `may_be_coded`, strings that were written with a
    /// dictionary keep it.
    pub fn read(
        &self,
        footer: &Footer,
        number: usize,
        column: usize,
        may_be_coded: bool,
    ) -> Result<ArrayRef> {
        let Footer { metadata, coded, checksums, .. } = footer;
        let group = metadata.metadata().row_group(number);
        let encodings = group.column(column).page_encoding_stats_mask();
        let is_coded = encodings.is_some_and(|encodings| encodings.is_only(Encoding::RLE_DICTIONARY));
        let metadata = if may_be_coded && is_coded { coded } else { metadata };
        let (offset, len) = group.column(column).byte_range();
        let bytes = self.file.read(Extent { offset, len, checksum: checksums[number][column] })?;
        let batch =
            ParquetRecordBatchReaderBuilder::new_with_metadata(Chunk { offset, bytes }, metadata.clone())
                .with_row_groups(vec![number])
                .with_projection(ProjectionMask::leaves(metadata.parquet_schema(), [column]))
                .with_batch_size(group.num_rows() as usize)
                .build()?
                .next()
                .ok_or_else(|| Error::Internal(format!("pack {number} of {} is empty", self.file.name)))??;
        Ok(batch.column(0).clone())
    }
}

fn as_dictionaries(metadata: &ArrowReaderMetadata) -> Result<ArrowReaderMetadata> {
    let coded = |field: &FieldRef| match field.data_type() {
        DataType::Binary => {
            Field::new_dictionary(field.name(), DataType::Int32, DataType::Binary, field.is_nullable())
        }
        _ => Field::clone(field),
    };
    let schema = Schema::new(Vec::from_iter(metadata.schema().fields().iter().map(coded)));
    Ok(ArrowReaderMetadata::try_new(
        metadata.metadata().clone(),
        ArrowReaderOptions::new().with_schema(schema.into()),
    )?)
}

/// The one column chunk that the decoder is to see of a file.
struct Chunk {
    offset: u64,
    bytes: Bytes,
}

impl Length for Chunk {
    fn len(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

impl ChunkReader for Chunk {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(self.get_bytes(start, self.len().saturating_sub(start) as usize)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let start = start
            .checked_sub(self.offset)
            .ok_or_else(|| ParquetError::EOF("read before the chunk".into()))?;
        self.bytes.get_bytes(start, length)
    }
}
