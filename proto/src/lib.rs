//! The subset of kvproto that Tideline speaks.
//!
//! Packages, services, messages and fields have kvproto's names and numbers, so these types talk to
//! a real TiKV and PD; fields that we never use are left out, and are skipped when decoding. Every
//! `bytes` field is a [`bytes::Bytes`], and a server method that is not overridden answers
//! `UNIMPLEMENTED`. [`convert`] joins our [`eraftpb`] to the types of the `raft` crate.

pub mod convert;

macro_rules! packages {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[allow(missing_docs, clippy::all, reason = "generated code")]
        pub mod $name {
            include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".rs"));
        }
    )*};
}

packages! {
    /// Raft messages, entries and conf changes.
    eraftpb,
    /// Why a store would not serve a request for a region.
    errorpb,
    /// Physical import.
    import_sstpb,
    /// Transactional requests to a store.
    kvrpcpb,
    /// Stores, regions and peers.
    metapb,
    /// The placement driver's service.
    pdpb,
    /// The commands inside Raft log entries.
    raft_cmdpb,
    /// What stores send each other: Raft envelopes and snapshots.
    raft_serverpb,
    /// The service that every store offers.
    tikvpb,
}
