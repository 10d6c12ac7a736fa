//! What each option does, through the attribute and the builder. The modules follow the headings of `docs/options.md`;
//! HTTP has a suite of its own.

mod adaptive;
mod borrowing;
mod bulkhead;
mod chaos;
mod circuit;
mod classify;
mod events;
mod fallback;
mod hedge;
mod keys;
mod local_set;
mod manual;
mod mark;
mod nesting;
mod on_retry;
mod options;
mod rate_limit;
mod rejections;
mod retry;
mod runtimes;
mod stalls;
mod stream;
mod thread_exit;
mod threads;
mod time_limits;
mod unpolled;
