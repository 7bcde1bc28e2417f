//! TPC-H rows for the peers to load, from the generator that the playground uses.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Result, bail};
use arrow::array::RecordBatchReader;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use tpchgen::generators as tpch;
use tpchgen_arrow as batches;

use crate::setup::Setup;

pub const TABLES: [&str; 8] =
    ["region", "nation", "supplier", "customer", "part", "partsupp", "orders", "lineitem"];

/// Writes a table as Parquet, and returns the file's path.
pub fn generate(setup: &Setup, table: &str) -> Result<PathBuf> {
    eprintln!("Generating {table} for the peers");
    let sf = setup.scale_factor;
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
    let path = setup.scratch.path().join(format!("{table}.parquet"));
    // The file is read once, so it is written the quickest way.
    let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
    let mut writer = ArrowWriter::try_new(File::create(&path)?, rows.schema(), Some(properties))?;
    for batch in rows {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(path)
}
