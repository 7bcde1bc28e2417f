//! As much of a WebDriver client as the dashboard's tests need, for a headless Chromium.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use serde_json::{Value, json};
use tempfile::TempDir;
use tideline_bench::process::Process;

use crate::fixture::{PATIENCE, eventually};

/// Keys, as WebDriver writes them.
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

/// Over a pipe, Chromium ends with its driver, also when a test fails.
const FLAGS: [&str; 8] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
];

pub struct Browser {
    http: reqwest::Client,
    session: String,
    _driver: Process,
    _profile: TempDir,
}

/// `CHROMEDRIVER`, which must then work, or else the one on `PATH`.
fn chromedriver() -> Option<PathBuf> {
    let on_path = || {
        let path = std::env::var_os("PATH")?;
        std::env::split_paths(&path).map(|dir| dir.join("chromedriver")).find(|file| file.exists())
    };
    std::env::var_os("CHROMEDRIVER").map(PathBuf::from).or_else(on_path)
}

impl Browser {
    /// There is none if ChromeDriver is not installed.
    pub async fn start() -> Result<Option<Self>> {
        let Some(executable) = chromedriver() else { return Ok(None) };
        let (found, mut port) = tokio::sync::mpsc::unbounded_channel();
        let driver = Process::spawn("chromedriver", Command::new(executable).arg("--port=0"), move |line| {
            if let Some((_, port)) = line.split_once("started successfully on port ") {
                let _ = found.send(port.trim_end_matches('.').to_owned());
            }
        })?;
        let port =
            tokio::time::timeout(PATIENCE, port.recv()).await?.context("ChromeDriver named no port")?;
        let profile = tempfile::tempdir()?;
        let mut args = Vec::from(FLAGS.map(String::from));
        args.push(format!("--user-data-dir={}", profile.path().display()));
        // Chromium does not start as root with its sandbox.
        args.extend((profile.path().metadata()?.uid() == 0).then(|| "--no-sandbox".into()));
        let wanted =
            json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let http = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build()?;
        let session = format!("http://127.0.0.1:{port}/session");
        let mut browser = Self { http, session, _driver: driver, _profile: profile };
        let made = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}})).await?;
        browser.session += &format!("/{}", made["sessionId"].as_str().context("no session")?);
        Ok(Some(browser))
    }

    async fn post(&self, command: &str, body: Value) -> Result<Value> {
        let response = self.http.post(format!("{}{command}", self.session)).json(&body).send().await?;
        let (status, mut reply) = (response.status(), response.json::<Value>().await?);
        ensure!(status.is_success(), "{command} {body}: {}", reply["value"]["message"]);
        Ok(reply["value"].take())
    }

    async fn devtools(&self, command: &str, parameters: Value) -> Result<Value> {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": parameters})).await
    }

    pub async fn open(&self, url: &str) -> Result<()> {
        self.post("/url", json!({"url": url})).await.map(drop)
    }

    /// Sets the window's width, and whether the user prefers `light` or `dark`.
    pub async fn emulate(&self, width: u32, scheme: &str) -> Result<()> {
        let metrics = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", metrics).await?;
        self.devtools("Emulation.setScrollbarsHidden", json!({"hidden": true})).await?;
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.devtools("Emulation.setEmulatedMedia", media).await.map(drop)
    }

    /// The value of a JavaScript expression.
    pub async fn evaluate(&self, expression: &str) -> Result<Value> {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    /// Waits until the text that the user sees in an element is `wanted`, and returns it.
    pub async fn text(&self, selector: &str, wanted: impl Fn(&str) -> bool) -> Result<String> {
        let (expression, mut last) =
            (format!("document.querySelector({})?.innerText", json!(selector)), Value::Null);
        let found = eventually(selector, async || {
            last = self.evaluate(&expression).await?;
            Ok(last.as_str().filter(|text| wanted(text)).map(str::to_owned))
        });
        found.await.with_context(|| format!("it reads {last}"))
    }

    /// Presses and releases each key in turn.
    pub async fn press(&self, keys: &str) -> Result<()> {
        let strokes =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": Value::from_iter(strokes)});
        self.post("/actions", json!({"actions": [keyboard]})).await.map(drop)
    }

    /// Presses Tab until the element `id` has the focus.
    pub async fn tab_to(&self, id: &str) -> Result<()> {
        eventually(id, async || {
            self.press(TAB).await?;
            Ok((self.evaluate("document.activeElement.id").await? == id).then_some(()))
        })
        .await
    }

    /// The errors in the console since the last call, refused loads and scripts among them.
    pub async fn errors(&self) -> Result<Value> {
        self.post("/se/log", json!({"type": "browser"})).await
    }

    /// Saves the whole page in the folder that `TIDELINE_SCREENSHOTS` names, if it is set.
    pub async fn screenshot(&self, name: &str) -> Result<()> {
        let Some(dir) = std::env::var_os("TIDELINE_SCREENSHOTS") else { return Ok(()) };
        let shot = self.devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true})).await?;
        let png = base64::prelude::BASE64_STANDARD.decode(shot["data"].as_str().context("no image")?)?;
        Ok(std::fs::write(PathBuf::from(dir).join(format!("{name}.png")), png)?)
    }

    pub async fn close(self) -> Result<()> {
        self.http.delete(&self.session).send().await?.error_for_status()?;
        Ok(())
    }
}
