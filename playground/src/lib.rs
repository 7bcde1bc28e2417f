//! The stand-in for TiDB: SQL writes as transactions.
