//! Time, threads and chance: what the mechanisms need from the machine that they run on.

pub(crate) mod clock;
pub(crate) mod random;
pub(crate) mod registry_context;
pub(crate) mod seldom;
pub(crate) mod spares;
pub(crate) mod sync;
pub(crate) mod timer;
