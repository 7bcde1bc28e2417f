//! Whole-system tests. Each starts the real `tideline` executable on ports of its own and uses it from
//! outside: over Flight SQL, and over TiKV's protocol where SQL cannot say what the test needs.

mod admin;
mod bank;
mod browser;
mod citizen;
mod cli;
mod ddl;
mod failover;
mod faults;
mod fixture;
mod live;
mod locks;
mod modes;
mod monitoring;
mod outside;
mod restart;
mod room;
mod rows;
mod tpch;
mod unaided;
mod window;
mod wire;
