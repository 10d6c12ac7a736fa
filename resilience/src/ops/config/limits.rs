//! How much a document may hold. Its bytes alone say too little: a table of two bytes takes a kilobyte to parse.

use std::cell::Cell;

pub(super) const MAX_BYTES: usize = 16_000_000;
pub(super) const TOO_LARGE: &str = "it is larger than the limit of 16 MB";

/// Keeps every walk of a tree well within a thread's stack, whichever parser made it.
pub(super) const MAX_DEPTH: usize = 64;

/// Lists count as tables.
pub(super) const MAX_TABLES: usize = 500_000;
const MAX_VALUES: usize = 2_000_000;

/// Counts what a document holds, while it is read.
pub(super) struct Size {
    max_tables: usize,
    tables: Cell<usize>,
    values: Cell<usize>,
}

impl Size {
    pub fn new(max_tables: usize) -> Self {
        Self { max_tables, tables: Cell::new(0), values: Cell::new(0) }
    }

    pub fn add_table(&self) -> Result<(), String> {
        count(&self.tables, self.max_tables, "tables and lists")
    }

    pub fn add_value(&self) -> Result<(), String> {
        count(&self.values, MAX_VALUES, "values")
    }
}

fn count(counted: &Cell<usize>, limit: usize, what: &str) -> Result<(), String> {
    counted.update(|counted| counted + 1);
    if counted.get() > limit { Err(format!("it passes the limit of {limit} {what}")) } else { Ok(()) }
}
