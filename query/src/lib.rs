//! DataFusion and Flight SQL over the replica.
