//! The interactive shell: a statement ends at its semicolon, and a failed one leaves the session open.

use std::time::Instant;

use anyhow::Result;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::Session;
use super::client::StatementError;
use super::script::Script;

const PROMPT: &str = "tideline> ";
const CONTINUATION: &str = "       -> ";

/// Reads and runs statements until Ctrl-D, `exit` or `quit`.
pub async fn run(session: &mut Session) -> Result<()> {
    eprintln!("End a statement with a semicolon. Ctrl-C cancels it, and Ctrl-D leaves.");
    let mut editor = DefaultEditor::new()?;
    let mut script = Script::default();
    let mut typed = Vec::new();
    loop {
        let line = match editor.readline(if script.is_open() { CONTINUATION } else { PROMPT }) {
            Ok(line) if !script.is_open() && is_exit(&line) => return Ok(()),
            Ok(line) => line,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => {
                script = Script::default();
                typed.clear();
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        let statements = script.push(&line);
        typed.push(line);
        if !script.is_open() {
            editor.add_history_entry(std::mem::take(&mut typed).join("\n"))?;
        }
        for statement in statements {
            if !timed(session, &statement).await? {
                break;
            }
        }
    }
}

fn is_exit(line: &str) -> bool {
    matches!(line.trim().trim_end_matches(';').to_lowercase().as_str(), "exit" | "quit" | "\\q")
}

/// Runs a statement and says how it went. Returns whether it succeeded.
async fn timed(session: &mut Session, statement: &str) -> Result<bool> {
    let start = Instant::now();
    let result = tokio::select! {
        result = session.run(statement) => result,
        signal = tokio::signal::ctrl_c() => {
            signal?;
            eprintln!("\nCancelled. A write may still have taken effect.");
            return Ok(false);
        }
    };
    let elapsed = start.elapsed();
    match result {
        Ok(None) => eprintln!("({elapsed:.1?})\n"),
        Ok(Some(1)) => eprintln!("1 row ({elapsed:.1?})\n"),
        Ok(Some(rows)) => eprintln!("{rows} rows ({elapsed:.1?})\n"),
        Err(error) => {
            eprintln!("Error: {}\n", error.downcast::<StatementError>()?);
            return Ok(false);
        }
    }
    Ok(true)
}
