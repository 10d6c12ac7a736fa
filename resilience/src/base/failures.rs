//! What telemetry says of recent failures, and the switches that let it say more.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// What has been failing lately. It displays as `ConnectionRefused 80%, timeout 20%`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RecentFailures {
    /// Up to five [kinds](crate::Verdict::kind), commonest first, each with its share of the failures, from 0 to 1.
    pub kinds: Vec<(&'static str, f64)>,
    /// The first 512 bytes of the last error's text, after [`Registry::report_error_text`](crate::Registry::report_error_text).
    pub last_error: Option<Arc<str>>,
    /// The key of the last call that failed, after [`Registry::report_keys`](crate::Registry::report_keys).
    pub last_key: Option<Arc<str>>,
}

impl fmt::Display for RecentFailures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kinds.iter().enumerate().try_for_each(|(index, (kind, share))| {
            write!(f, "{}{kind} {:.0}%", if index == 0 { "" } else { ", " }, (share * 100.0).max(1.0))
        })
    }
}

/// As much of an error's text as telemetry holds.
pub(crate) fn excerpt(text: &str) -> Arc<str> {
    text[..text.floor_char_boundary(512)].into()
}

/// Users' data, which telemetry holds only if it is told to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Detail {
    ErrorText,
    Keys,
}

impl Detail {
    pub const ALL: [Self; 2] = [Self::ErrorText, Self::Keys];
}

#[cfg(feature = "config")]
impl Detail {
    /// The section of a file that has the switches.
    pub const SECTION: &str = "telemetry";

    pub fn name(self) -> &'static str {
        match self {
            Self::ErrorText => "error_text",
            Self::Keys => "keys",
        }
    }

    pub fn doc(self) -> &'static str {
        match self {
            Self::ErrorText => "Adds the last error's text to logs, events and the dashboard. Default: false.",
            Self::Keys => "Adds the key of a call that fails to logs, events and the dashboard. Default: false.",
        }
    }
}

/// Which details are on. Relaxed: a failure that races with a change may go either way.
#[derive(Default)]
pub(crate) struct Switches([AtomicBool; Detail::ALL.len()]);

impl Switches {
    pub fn is_on(&self, detail: Detail) -> bool {
        self.0[detail as usize].load(Ordering::Relaxed)
    }

    pub fn set(&self, detail: Detail, on: bool) {
        self.0[detail as usize].store(on, Ordering::Relaxed);
    }

    /// What was recorded while its switch was on, unless that has been turned off since.
    pub fn show(&self, detail: Detail, text: &Option<Arc<str>>) -> Option<Arc<str>> {
        text.clone().filter(|_| self.is_on(detail))
    }
}
