//! A hang is noticed with no timeout set, and slow work is left alone.

mod callers;
mod cuts;
mod hangs;
mod limits;
mod runtimes;
mod sharing;
mod slow_work;
mod stuck;
mod world;
