//! Parquet files for the peers. TPC-H's rows come from the generator that the playground uses.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::{RecordBatch, RecordBatchReader};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use tpchgen::generators as tpch;
use tpchgen_arrow as batches;

use crate::setup::Setup;

pub const TABLES: [&str; 8] =
    ["region", "nation", "supplier", "customer", "part", "partsupp", "orders", "lineitem"];

#[derive(clap::Args)]
pub struct Scale {
    /// The TPC-H scale factor
    #[arg(long, default_value_t = 1.0, value_parser = parse_scale)]
    pub sf: f64,
}

fn parse_scale(text: &str) -> Result<f64> {
    let sf: f64 = text.parse()?;
    ensure!(sf > 0.0 && sf.is_finite(), "it must be a positive number");
    Ok(sf)
}

/// Writes a table of TPC-H unless that is done, and returns the file's path.
pub fn generate(setup: &Setup, sf: f64, table: &str) -> Result<PathBuf> {
    if path(setup, table).exists() {
        return Ok(path(setup, table));
    }
    let rows: Box<dyn RecordBatchReader> = match table {
        "region" => Box::new(batches::RegionArrow::new(tpch::RegionGenerator::new(sf, 1, 1))),
        "nation" => Box::new(batches::NationArrow::new(tpch::NationGenerator::new(sf, 1, 1))),
        "supplier" => Box::new(batches::SupplierArrow::new(tpch::SupplierGenerator::new(sf, 1, 1))),
        "customer" => Box::new(batches::CustomerArrow::new(tpch::CustomerGenerator::new(sf, 1, 1))),
        "part" => Box::new(batches::PartArrow::new(tpch::PartGenerator::new(sf, 1, 1))),
        "partsupp" => Box::new(batches::PartSuppArrow::new(tpch::PartSuppGenerator::new(sf, 1, 1))),
        "orders" => Box::new(batches::OrderArrow::new(tpch::OrderGenerator::new(sf, 1, 1))),
        "lineitem" => Box::new(batches::LineItemArrow::new(tpch::LineItemGenerator::new(sf, 1, 1))),
        _ => bail!("TPC-H has no table {table}"),
    };
    write(setup, table, rows.map(|batch| batch.expect("the generator cannot fail")))
}

fn path(setup: &Setup, table: &str) -> PathBuf {
    setup.scratch.path().join(format!("{table}.parquet"))
}

/// Writes at least one batch, and returns the file's path. DataFusion queries the file as it is, so it has
/// dictionaries, statistics and the codec that is quickest to read.
pub fn write(setup: &Setup, table: &str, batches: impl Iterator<Item = RecordBatch>) -> Result<PathBuf> {
    eprintln!("Generating {table} for the peers");
    let (path, mut batches) = (path(setup, table), batches.peekable());
    let schema = batches.peek().context("the table is empty")?.schema();
    let properties = WriterProperties::builder().set_compression(Compression::LZ4_RAW).build();
    let mut writer = ArrowWriter::try_new(File::create(&path)?, schema, Some(properties))?;
    batches.try_for_each(|batch| writer.write(&batch))?;
    writer.close()?;
    Ok(path)
}

/// Random bits that follow from a value, and differ for each salt.
pub fn mix(value: u64, salt: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&value.to_le_bytes(), salt)
}
