//! Bounds on allocations and sizes.

mod allocation;
mod keys;
mod size;
