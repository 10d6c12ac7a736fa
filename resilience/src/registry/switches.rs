//! Whether telemetry holds errors' text and keys.

use super::{Registry, RegistryState};
use crate::base::failures::Detail;

impl Registry {
    /// Adds the last error's text to logs, events, health and the dashboard. It is off by default, since an error may
    /// quote a URL, a query or a customer's data. A file's `[telemetry] error_text` outranks it.
    ///
    /// ```
    /// resilience::registry().report_error_text(true);
    /// ```
    pub fn report_error_text(&self, on: bool) {
        self.state().set_switch(Detail::ErrorText, on);
    }

    /// Likewise adds the key of a call that fails, if the key has a circuit, a rate limit or a bulkhead of its own. A
    /// file's `[telemetry] keys` outranks it. No key is ever a metric's label.
    pub fn report_keys(&self, on: bool) {
        self.state().set_switch(Detail::Keys, on);
    }
}

impl RegistryState {
    fn set_switch(&mut self, detail: Detail, on: bool) {
        self.switches_in_code[detail as usize] = on;
        self.commit_switches();
    }

    pub(super) fn commit_switches(&self) {
        for detail in Detail::ALL {
            let on = self.model.switch(detail).unwrap_or(self.switches_in_code[detail as usize]);
            self.live.context.switches.set(detail, on);
        }
    }
}
