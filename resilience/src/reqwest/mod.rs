//! Middleware for reqwest clients.
