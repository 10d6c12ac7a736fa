//! Tests of the tower, gRPC and SQL adapters.
