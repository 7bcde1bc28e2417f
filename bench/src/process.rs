//! A child process that ends with its owner and leaves no files behind.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

/// How often a wait looks again.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

/// A running program. Dropping it sends SIGKILL.
pub struct Process {
    name: String,
    child: Child,
    /// The child's `TMPDIR`, which it cannot clear when it is killed.
    _scratch: TempDir,
}

impl Process {
    /// Starts `command` and hands each line of its output to `on_line`. Its log is repeated on our standard
    /// error under `name`, where a test shows it only on failure.
    pub fn spawn(
        name: &str,
        command: &mut Command,
        on_line: impl FnMut(String) + Send + 'static,
    ) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        command.env("TMPDIR", scratch.path());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let label = name.to_owned();
        follow(child.stdout.take().expect("it is piped"), on_line);
        follow(child.stderr.take().expect("it is piped"), move |line| eprintln!("[{label}] {line}"));
        Ok(Self { name: name.to_owned(), child, _scratch: scratch })
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Fails if the process has ended.
    pub fn check_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("{} ended with {status}", self.name),
            None => Ok(()),
        }
    }

    /// Sends SIGTERM and waits for the end.
    pub async fn terminate(mut self) -> Result<ExitStatus> {
        self.check_running()?;
        kill(Pid::from_raw(self.child.id().try_into()?), Signal::SIGTERM)?;
        let start = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            ensure!(
                start.elapsed() < STOP_TIMEOUT,
                "{} still runs {STOP_TIMEOUT:?} after SIGTERM",
                self.name
            );
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Err(error) = self.child.kill().and_then(|()| self.child.wait()) {
            eprintln!("cannot kill {}: {error}", self.name);
        }
    }
}

fn follow(pipe: impl Read + Send + 'static, mut on_line: impl FnMut(String) + Send + 'static) {
    std::thread::spawn(move || {
        for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
            on_line(String::from_utf8_lossy(&line).into_owned());
        }
    });
}
