//! The states that calls pass through. The circuit, the bulkhead, the rate limit and the retry rules know nothing of
//! each other: only the engine puts them in order.

pub(crate) mod bulkhead;
pub(crate) mod chaos;
pub(crate) mod circuit;
pub(crate) mod counters;
pub(crate) mod failures;
#[cfg(test)]
pub(crate) mod fixtures;
pub(crate) mod hedge;
pub(crate) mod keyed;
pub(crate) mod latency;
pub(crate) mod rate_limit;
pub(crate) mod replicas;
pub(crate) mod retry;
pub(crate) mod slowest_answer;
