//! Prints a result while it arrives, in bounded memory.

use std::io::{self, Write};

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::json::writer::LineDelimited;
use arrow::util::display::FormatOptions;
use arrow::util::pretty::pretty_format_batches_with_options;

use super::client::{Batches, Outcome};

/// A table's column widths depend on all its rows, so a long result is drawn as several tables of about
/// this many.
const TABLE_ROWS: usize = 10_000;

/// How results are printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Aligned columns, and a line for each write
    Table,
    /// A header line and a line for each row; NULL is empty
    Csv,
    /// An array of objects for each query
    Json,
}

/// Prints to standard output. Returns the number of rows if the statement was a query.
pub async fn print(outcome: Outcome, format: Format) -> Result<Option<usize>> {
    match (outcome, format) {
        (Outcome::Affected(0), Format::Table) => emit(b"OK\n")?,
        (Outcome::Affected(1), Format::Table) => emit(b"OK, 1 row affected\n")?,
        (Outcome::Affected(rows), Format::Table) => emit(format!("OK, {rows} rows affected\n").as_bytes())?,
        (Outcome::Affected(_), Format::Csv | Format::Json) => {}
        (Outcome::Rows(mut batches), Format::Table) => return table(&mut batches).await.map(Some),
        (Outcome::Rows(mut batches), Format::Csv) => return csv(&mut batches).await.map(Some),
        (Outcome::Rows(mut batches), Format::Json) => return json(&mut batches).await.map(Some),
    }
    Ok(None)
}

/// Whether printing failed because the reader left, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Arrow's writers turn I/O errors into text, so they write to memory and only this touches the output.
fn emit(bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes)?;
    stdout.flush()
}

async fn table(batches: &mut Batches) -> Result<usize> {
    let draw = |page: &[RecordBatch]| {
        let table = pretty_format_batches_with_options(page, &FormatOptions::new().with_null("NULL"))?;
        anyhow::Ok(emit(format!("{table}\n").as_bytes())?)
    };
    let mut page = vec![RecordBatch::new_empty(batches.schema.clone())];
    let (mut rows, mut drawn) = (0, 0);
    while let Some(batch) = batches.next().await? {
        if rows - drawn >= TABLE_ROWS {
            draw(&std::mem::take(&mut page))?;
            drawn = rows;
        }
        rows += batch.num_rows();
        page.push(batch);
    }
    draw(&page)?;
    Ok(rows)
}

async fn csv(batches: &mut Batches) -> Result<usize> {
    let write = |batch: &RecordBatch, header| {
        let mut writer = arrow::csv::WriterBuilder::new().with_header(header).build(Vec::new());
        writer.write(batch)?;
        anyhow::Ok(emit(&writer.into_inner())?)
    };
    // A query that fails at once prints nothing, not even its header.
    let first = batches.next().await?.unwrap_or_else(|| RecordBatch::new_empty(batches.schema.clone()));
    write(&first, true)?;
    let mut rows = first.num_rows();
    while let Some(batch) = batches.next().await? {
        write(&batch, false)?;
        rows += batch.num_rows();
    }
    Ok(rows)
}

async fn json(batches: &mut Batches) -> Result<usize> {
    let mut rows = 0;
    while let Some(batch) = batches.next().await? {
        let builder = arrow::json::WriterBuilder::new().with_explicit_nulls(true);
        let mut writer = builder.build::<_, LineDelimited>(Vec::new());
        writer.write(&batch)?;
        let mut text = String::new();
        for object in String::from_utf8(writer.into_inner())?.lines() {
            text.push_str(if rows == 0 { "[" } else { ",\n " });
            text.push_str(object);
            rows += 1;
        }
        emit(text.as_bytes())?;
    }
    emit(if rows == 0 { b"[]\n" } else { b"]\n" })?;
    Ok(rows)
}
