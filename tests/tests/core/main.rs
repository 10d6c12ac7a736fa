//! The circuit, retries, the bulkhead, time limits, fallbacks and the registry, through the attribute and the builder.

#[macro_use]
mod subject;

mod allocation;
mod backoff;
mod borrowing;
mod budget;
mod bulkhead;
mod circuit;
mod events;
mod hooks;
mod nesting;
mod options;
mod probes;
mod registry;
mod reload;
mod retry;
mod runtimes;
mod threads;
mod time_limits;
