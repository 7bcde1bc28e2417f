//! A real MySQL, through its command-line client, and answers in the form that the client prints.

use std::fmt::Write as _;
use std::io::{Seek, Write as _};
use std::process::Command;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, DurationMicrosecondType};
use arrow::util::display::array_value_to_string;
use tideline_codec::time::duration_text;

use super::fixture::Outcome;
use super::tables;

/// Rows, each with tabs between its cells, or an error's text.
pub(super) type Reply = Result<Vec<String>, String>;

const END: &str = "-- end --";
/// It is dropped and made again for each run.
const DATABASE: &str = "tideline_suite";

/// Runs statements, each on one line, over fresh tables. `TIDELINE_MYSQL` is the command that reaches the server.
pub(super) fn ask(statements: &[String]) -> Vec<Reply> {
    let command = std::env::var("TIDELINE_MYSQL")
        .expect("set TIDELINE_MYSQL to a command such as `mysql --socket=PATH`");
    let tables = tables::script();
    let mut script = format!(
        "DROP DATABASE IF EXISTS {DATABASE}; CREATE DATABASE {DATABASE} COLLATE utf8mb4_bin; USE {DATABASE};
         SET NAMES utf8mb4 COLLATE utf8mb4_bin; SET time_zone = '+00:00'; {tables}\nSELECT '{END}';\n"
    );
    let first_line = script.lines().count() + 1;
    statements.iter().for_each(|statement| writeln!(script, "{statement}; SELECT '{END}';").unwrap());
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(script.as_bytes()).and_then(|()| input.rewind()).unwrap();
    let mut words = command.split_whitespace();
    let options =
        ["--batch", "--force", "--skip-column-names", "--binary-as-hex", "--default-character-set=utf8mb4"];
    let output = Command::new(words.next().unwrap()).args(words).args(options).stdin(input).output().unwrap();
    let (printed, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let row = |line: &str| Vec::from_iter(line.split('\t').map(visible)).join("\t");
    let mut replies: Vec<Reply> =
        printed.split(&format!("{END}\n")).skip(1).map(|rows| Ok(rows.lines().map(row).collect())).collect();
    assert_eq!(replies.pop().map(|_| replies.len()), Some(statements.len()), "{errors}");
    for error in errors.lines().filter(|line| line.starts_with("ERROR")) {
        let line: usize = error
            .split(" at line ")
            .nth(1)
            .and_then(|rest| rest.split(':').next()?.parse().ok())
            .expect(error);
        replies[line.checked_sub(first_line).expect(error)] = Err(error.into());
    }
    replies
}

/// Quotes a cell whose ends could not be seen.
fn visible(cell: &str) -> String {
    if cell.is_empty() || cell.trim() != cell { format!("'{cell}'") } else { cell.into() }
}

/// A time is printed with six digits of a second, since Arrow's types do not say how many it has.
fn cell(column: &ArrayRef, row: usize) -> String {
    let text = || array_value_to_string(column, row).unwrap();
    match column.data_type() {
        _ if column.logical_nulls().is_some_and(|nulls| nulls.is_null(row)) => "NULL".into(),
        DataType::BinaryView => format!("0x{}", text().to_uppercase()),
        DataType::Timestamp(..) => text().replace('T', " ").replace('Z', ""),
        DataType::Duration(_) => duration_text(column.as_primitive::<DurationMicrosecondType>().value(row)),
        _ => visible(
            &text().replace('\\', r"\\").replace('\0', r"\0").replace('\n', r"\n").replace('\t', r"\t"),
        ),
    }
}

fn cells_agree(data_type: &DataType, has_branches: bool, ours: &str, theirs: &str) -> bool {
    let without_zeros = |time: &str| {
        if time.contains('.') { time.trim_end_matches('0').trim_end_matches('.') } else { time }.to_owned()
    };
    let is_near = |error: f64| match (ours.parse::<f64>(), theirs.parse::<f64>()) {
        (Ok(a), Ok(b)) => (a - b).abs() <= error * a.abs().max(b.abs()),
        _ => false,
    };
    ours == theirs
        || match data_type {
            // The last digits of a sum depend on the order of addition, and MySQL prints six of a FLOAT.
            DataType::Float64 => is_near(1e-12),
            DataType::Float32 => is_near(1e-5),
            DataType::Timestamp(..) | DataType::Duration(_) => without_zeros(ours) == without_zeros(theirs),
            // MySQL prints a branch with its own scale, not with that of the result's type.
            decimal if decimal.is_decimal() => has_branches && without_zeros(ours) == without_zeros(theirs),
            // A BIT is a number here, and bytes there.
            DataType::UInt64 => theirs
                .strip_prefix("0x")
                .is_some_and(|hex| u64::from_str_radix(hex, 16).ok() == ours.parse().ok()),
            _ => false,
        }
}

impl Outcome {
    pub(super) fn printed(&self) -> Vec<String> {
        let rows = self.batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)));
        rows.map(|(batch, row)| {
            Vec::from_iter(batch.columns().iter().map(|column| cell(column, row))).join("\t")
        })
        .collect()
    }

    /// Whether these are the rows that MySQL printed for `sql`.
    pub(super) fn agrees(&self, sql: &str, theirs: &[String], is_ordered: bool) -> bool {
        let (schema, has_branches) = (self.plan.schema(), sql.contains("CASE ") || sql.contains("if("));
        let agree = |ours: &String, theirs: &String| {
            let mut cells = schema.fields().iter().zip(ours.split('\t').zip(theirs.split('\t')));
            theirs.split('\t').count() == schema.fields().len()
                && cells.all(|(field, (a, b))| cells_agree(field.data_type(), has_branches, a, b))
        };
        let mut unmatched = theirs.to_vec();
        let mut take = |ours: &String| {
            let at = unmatched
                .iter()
                .take(if is_ordered { 1 } else { usize::MAX })
                .position(|theirs| agree(ours, theirs));
            at.map(|at| unmatched.remove(at)).is_some()
        };
        self.printed().iter().all(&mut take) && unmatched.is_empty()
    }
}
