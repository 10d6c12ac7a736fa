//! The rules as plainly as they can be written. Times are in milliseconds.

mod budget;
pub mod circuit;
pub mod hedges;
pub mod nesting;
pub mod queues;
pub mod retries;
pub mod streams;
