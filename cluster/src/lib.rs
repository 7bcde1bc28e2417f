//! A client of PD and TiKV.
