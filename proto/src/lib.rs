//! The subset of kvproto that Tideline speaks.
