//! Follows a file by reading it again and again.
//!
//! Content is the one thing that tells of every kind of edit: a write in place, a rename over the file, a swapped
//! symbolic link anywhere on its path, or a change on a network mount.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tokio::runtime::Handle;

use super::Config;
use super::format;
use crate::base::error::Error;
use crate::registry::{Registry, Watch};

const INTERVAL: Duration = Duration::from_millis(250);
/// The further reads that must find the same content, so that half of a write is not taken for an edit.
const CONFIRMATIONS: u32 = 3;

/// A file that a registry follows. Dropping this does not end that: only [`stop`](Self::stop) does, or watching again.
#[derive(Clone, Debug)]
pub struct Watcher {
    registry: Registry,
    watch: Watch,
}

impl Watcher {
    /// Applies no more edits. The last settings stay in force.
    pub fn stop(self) {
        self.registry.end_watch(self.watch);
    }
}

impl Registry {
    /// Applies the file now, and each later edit about a second after it is saved, from a thread of its own. A
    /// registry follows one file at a time, so this ends any earlier watch.
    ///
    /// An edit is refused if it has a mistake, leaves the file empty or missing, or leaves undefined a name that a
    /// policy or a function refers to. The last good settings then stay, and the failure is logged, sent to
    /// [listeners](Self::on_event) and shown in the [snapshot](Self::snapshot).
    ///
    /// ```no_run
    /// resilience::registry().watch("resilience.toml")?;
    /// # Ok::<(), resilience::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the file cannot be applied now. It is not watched then.
    pub fn watch(&self, path: impl AsRef<Path>) -> Result<Watcher, Error> {
        self.watch_with(path, Ok)
    }

    /// As [`watch`](Self::watch), passing each version through `prepare`, which may add to it or refuse it.
    ///
    /// ```no_run
    /// resilience::registry().watch_with("resilience.toml", resilience::Config::with_env)?;
    /// # Ok::<(), resilience::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`watch`](Self::watch).
    pub fn watch_with(
        &self,
        path: impl AsRef<Path>,
        mut prepare: impl FnMut(Config) -> Result<Config, Error> + Send + 'static,
    ) -> Result<Watcher, Error> {
        let source: Arc<str> = path.as_ref().to_string_lossy().into();
        let fail = |problem: String| Error::new(format!("{source}: {problem}"));
        // The process may change its directory. Links stay unresolved, since they may be swapped.
        let path = std::path::absolute(path).map_err(|error| fail(error.to_string()))?;
        let content = format::read(&path);
        let config = prepare(Config::from_file(&source, &path, &content)?)?;
        let watch = self.begin_watch(&source, config.loaded)?;

        let (registry, name, runtime) = (self.clone(), source.clone(), Handle::try_current().ok());
        let follow = move || {
            // States that are reconfigured read the runtime's clock, which may be paused.
            let _clock = runtime.as_ref().map(Handle::enter);
            let mut edits = Edits::after(content);
            while registry.is_watched_by(watch) {
                thread::sleep(INTERVAL);
                let Some(content) = edits.observe(format::read(&path)) else { continue };
                let config = Config::from_file(&name, &path, &content.clone().and_then(not_blank)).and_then(|config| {
                    catch_unwind(AssertUnwindSafe(|| prepare(config)))
                        .unwrap_or_else(|_| Err(Error::new(format!("{name}: preparing it panicked"))))
                });
                // A failure has been recorded, and there is no caller to return it to.
                let _ = registry.reload(&name, config.map(|config| config.loaded), Some(watch));
            }
        };
        let spawned = thread::Builder::new().name("resilience-watch".to_owned()).spawn(follow);
        spawned.map_err(|error| fail(format!("it is applied, but no thread can watch it: {error}")))?;
        Ok(Watcher { registry: self.clone(), watch })
    }
}

fn not_blank(text: String) -> Result<String, String> {
    if text.trim().is_empty() { Err("it is empty".to_owned()) } else { Ok(text) }
}

/// A file's text, or why there is none.
type Content = Result<String, String>;

/// Picks from a series of reads the contents that are new and have stopped changing.
struct Edits {
    settled: Content,
    /// A different content, and how often it has been confirmed.
    pending: Option<(Content, u32)>,
}

impl Edits {
    fn after(settled: Content) -> Self {
        Self { settled, pending: None }
    }

    fn observe(&mut self, content: Content) -> Option<&Content> {
        let confirmed =
            self.pending.take().filter(|(pending, _)| *pending == content).map_or(0, |(_, count)| count + 1);
        if content == self.settled {
            return None;
        }
        if confirmed < CONFIRMATIONS {
            self.pending = Some((content, confirmed));
            return None;
        }
        self.settled = content;
        Some(&self.settled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a read, after one of `a`. Returns the edits, with the index of the read that settled each.
    fn edits(reads: &str) -> Vec<(usize, String)> {
        let mut edits = Edits::after(Ok("a".to_owned()));
        let observe = |(index, read): (usize, char)| Some((index, edits.observe(Ok(read.into()))?.clone().unwrap()));
        reads.chars().enumerate().filter_map(observe).collect()
    }

    #[test]
    fn an_edit_is_taken_once_and_within_two_seconds() {
        assert_eq!(edits("bbbbbbbbbb"), [(3, "b".to_owned())]);
        assert!(INTERVAL * 4 < Duration::from_secs(2));
    }

    #[test]
    fn content_that_is_still_changing_is_not_taken() {
        assert_eq!(edits("bbbcccbbbdddd"), [(12, "d".to_owned())]);
    }

    #[test]
    fn a_file_that_comes_back_as_it_was_is_no_edit() {
        assert_eq!(edits("bbbabbbaaaaa"), []);
    }

    #[test]
    fn undoing_an_edit_is_an_edit() {
        assert_eq!(edits("bbbbaaaa"), [(3, "b".to_owned()), (7, "a".to_owned())]);
    }
}
