//! Tests of state shared through Redis.
