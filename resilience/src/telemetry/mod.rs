//! Health, events and metrics, read from a registry when asked for.
