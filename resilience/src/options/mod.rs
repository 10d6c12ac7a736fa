//! The one vocabulary of the attribute, the builder and the file.
//!
//! Each of the three hands over [`Entry`]s. `const fn`s check them against the [`table`], so the attribute's mistakes
//! are compile errors in the very words that the builder and the file return. What passes becomes [`Options`], from
//! which each mechanism's typed settings are read.

mod check;
mod compact;
mod define;
mod input;
mod mistake;
mod name;
mod set;
mod spec;
mod table;
mod value;

pub use check::{Entry, Finding, check_attribute};
pub(crate) use compact::CompactRetry;
pub(crate) use define::{doc_link, off_doc};
pub use input::{Input, constant};
pub(crate) use mistake::Mistake;
#[cfg(feature = "axum")]
pub(crate) use mistake::edit_distance;
#[cfg(feature = "config")]
pub(crate) use mistake::nearest;
#[cfg(feature = "config")]
pub(crate) use name::MAX_NAME;
pub(crate) use name::name_mistake;
pub use set::Origin;
pub(crate) use set::{Conflict, Contradiction, Options, Setting};
#[cfg(feature = "config")]
pub(crate) use spec::{FOREVER, Kind};
pub(crate) use spec::{Group, Key};
pub use table::*;
pub(crate) use value::Value;
