//! Middleware for axum servers.
