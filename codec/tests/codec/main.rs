//! The codec against upstream's bytes, a real TiKV's bytes, its own encoders, and damage.

mod collations;
mod damage;
mod partitions;
mod recordings;
mod region;
mod round_trips;
mod samples;
mod vectors;
