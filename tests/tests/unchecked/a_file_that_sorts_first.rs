//! A definition whose file comes before `main.rs`, though its line comes after that of its rival there.
//!
//! The order of files decides first, and lines only within a file, so that neither the order of calls nor the order in
//! which the linker lists functions has any say.

use resilience::resilient;
use tests::Outcome;

const CONCURRENCY: u32 = 7;

/// Conflicts with `written_first` about `concurrency`.
#[resilient(bulkhead(name = "db", concurrency = CONCURRENCY))]
pub async fn query() -> Outcome {
    Ok(())
}
