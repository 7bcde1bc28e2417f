//! Read progress, lock bounds, pins and the read gate.
