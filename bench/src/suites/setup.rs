//! What a suite needs before it starts: the executable, and Python with the peers.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

/// The folder of this crate.
pub const SOURCES: &str = env!("CARGO_MANIFEST_DIR");

pub struct Setup {
    pub tideline: PathBuf,
    pub python: PathBuf,
    /// Holds the generated rows and the peers' databases.
    pub scratch: TempDir,
}

impl Setup {
    pub fn prepare(tideline: PathBuf) -> Result<Self> {
        Ok(Self {
            python: install_peers(&directory()?.join("venv"))?,
            tideline,
            scratch: tempfile::tempdir()?,
        })
    }
}

/// Tideline uses every core, and so do the peers.
pub fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// The folder that keeps the virtual environment and the results between runs.
pub fn directory() -> Result<PathBuf> {
    let directory = workspace()?.join("target/bench");
    std::fs::create_dir_all(&directory)?;
    Ok(directory)
}

fn workspace() -> Result<&'static Path> {
    Path::new(SOURCES).parent().context("the crate is outside its workspace")
}

fn install_peers(venv: &Path) -> Result<PathBuf> {
    let python = venv.join("bin/python");
    if !venv.join("bin/pip").exists() {
        eprintln!("Installing the peers in {}", venv.display());
        output(Command::new("python3").args(["-m", "venv"]).arg(venv))?;
    }
    let install = ["-m", "pip", "install", "--disable-pip-version-check", "--requirement"];
    output(Command::new(&python).args(install).arg(Path::new(SOURCES).join("requirements.txt")))?;
    Ok(python)
}

pub fn build_tideline() -> Result<PathBuf> {
    #[derive(serde::Deserialize)]
    struct Message {
        executable: Option<PathBuf>,
    }
    let build = ["build", "--release", "--bin", "tideline", "--message-format", "json-render-diagnostics"];
    let mut cargo = Command::new(env!("CARGO"));
    // `cargo run` describes this crate in the environment. Build scripts that watch those variables would
    // take them for a change, and build their dependents again.
    for (name, _) in std::env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            cargo.env_remove(name);
        }
    }
    let messages = output(cargo.args(build).current_dir(workspace()?))?;
    let messages = serde_json::Deserializer::from_slice(&messages).into_iter::<Message>();
    let messages = messages.collect::<Result<Vec<_>, _>>()?;
    messages.into_iter().find_map(|message| message.executable).context("cargo built no executable")
}

pub fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(output.stdout)
}
