//! Bounds on allocations and sizes.

mod allocation;
mod files;
mod keys;
mod size;
mod stalls;
mod timer;
