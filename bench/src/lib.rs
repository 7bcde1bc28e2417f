//! Drives the `tideline` executable from outside, as a user does. The benchmarks and the system tests share it.

pub mod answer;
pub mod bank;
#[path = "../../src/sql/client.rs"]
pub mod client;
pub mod process;
pub mod server;
pub mod session;
pub mod tpch;
