//! Tests of metrics, events and health.
