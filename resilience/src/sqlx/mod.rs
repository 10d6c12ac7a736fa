//! What sqlx's errors mean.
