//! The embedded stand-in for PD and TiKV.
