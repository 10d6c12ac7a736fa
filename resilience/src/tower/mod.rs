//! A layer for any tower service.
