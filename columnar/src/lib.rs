//! Versioned columnar tables.
