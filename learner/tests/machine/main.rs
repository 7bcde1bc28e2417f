//! Drives the real region logic, on real disks, with a test in the place of the network.

mod harness;
mod leader;
mod limits;
mod recordings;
mod scripts;
