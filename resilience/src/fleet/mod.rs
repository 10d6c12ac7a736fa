//! One quota and one circuit for a whole fleet, on Redis.
