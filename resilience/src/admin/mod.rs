//! An axum router and a page to see and steer a registry.
