//! TiKV and TiDB bytes: keys, MVCC records, rows, schemas and SST files.
