//! Following a real file. Each test waits for the watcher's own events.

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};

use resilience::{Config, Event, Policy, Registry};
use tempfile::TempDir;
use tests::secs;

use crate::{assert_mentions, value};

struct Rig {
    directory: TempDir,
    path: PathBuf,
    registry: Registry,
    events: Receiver<Event>,
}

fn version(number: u32) -> String {
    format!("policies.a.max_keys = {number}")
}

impl Rig {
    fn new() -> Self {
        let (directory, registry, (sender, events)) = (tempfile::tempdir().unwrap(), Registry::new(), mpsc::channel());
        let path = directory.path().join("resilience.toml");
        fs::write(&path, version(1)).unwrap();
        registry.on_event(move |event| drop(sender.send(event.clone())));
        Self { directory, path, registry, events }
    }

    /// The handle is dropped at once, which must not end the watch.
    fn watching() -> Self {
        let rig = Self::new();
        rig.registry.watch(&rig.path).unwrap();
        rig.expect_version(1);
        rig
    }

    fn write(&self, text: &str) {
        fs::write(&self.path, text).unwrap();
    }

    #[track_caller]
    fn expect_version(&self, number: u32) {
        let event = self.events.recv_timeout(secs(60)).unwrap();
        assert!(matches!(event, Event::Reloaded { .. }), "{event:?}");
        assert_eq!(value(&self.registry, "a", "max_keys"), number.to_string());
        assert_eq!(self.registry.snapshot().reloads.last_error, None);
    }

    #[track_caller]
    fn expect_failure(&self, problem: &str) {
        let event = self.events.recv_timeout(secs(60)).unwrap();
        assert!(matches!(event, Event::ReloadFailed { .. }), "{event:?}");
        assert_mentions(self.registry.snapshot().reloads.last_error.unwrap(), &[problem]);
        assert_eq!(value(&self.registry, "a", "max_keys"), "1");
    }
}

#[test]
fn a_write_in_place_and_a_rename_on_save_are_applied() {
    let rig = Rig::watching();
    rig.write(&version(2));
    rig.expect_version(2);

    let draft = rig.directory.path().join("draft");
    fs::write(&draft, version(3)).unwrap();
    fs::rename(draft, &rig.path).unwrap();
    rig.expect_version(3);
}

#[cfg(unix)]
#[test]
fn a_kubernetes_symlink_swap_is_applied() {
    use std::os::unix::fs::symlink;

    let rig = Rig::new();
    let at = |name: &str| rig.directory.path().join(name);
    let publish = |number: u32| {
        let directory = at(&format!("..{number}"));
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("resilience.toml"), version(number)).unwrap();
        symlink(directory, at("..data_tmp")).unwrap();
        fs::rename(at("..data_tmp"), at("..data")).unwrap();
    };
    publish(1);
    fs::remove_file(&rig.path).unwrap();
    symlink("..data/resilience.toml", &rig.path).unwrap();
    rig.registry.watch(&rig.path).unwrap();
    rig.expect_version(1);

    publish(2);
    fs::remove_dir_all(at("..1")).unwrap();
    rig.expect_version(2);
}

#[test]
fn a_bad_an_empty_or_a_missing_file_leaves_the_last_good_one() {
    let rig = Rig::watching();
    rig.write("policies.a.max_keys = 0");
    rig.expect_failure("resilience.toml: policies.a.max_keys");
    rig.write("\n");
    rig.expect_failure("resilience.toml: it is empty");
    fs::remove_file(&rig.path).unwrap();
    rig.expect_failure("resilience.toml: it cannot be read");
    rig.write(&version(2));
    rig.expect_version(2);
    assert_eq!(rig.registry.snapshot().reloads.failed, 3);
}

#[test]
fn an_edit_that_takes_a_definition_from_its_users_is_refused() {
    let rig = Rig::watching();
    Policy::builder("child").extends("a").build_in(&rig.registry).unwrap();
    rig.write("policies.typo.max_keys = 2");
    rig.expect_failure("`a`, which nothing defines");
}

#[test]
fn variables_hold_across_edits() {
    let rig = Rig::new();
    let variables = [("RESILIENCE__POLICIES__A__TIMEOUT", "3s")];
    rig.registry.watch_with(&rig.path, move |config| config.with_vars(variables)).unwrap();
    rig.expect_version(1);
    rig.write(&format!("{}\npolicies.a.timeout = \"9s\"", version(2)));
    rig.expect_version(2);
    assert_eq!(value(&rig.registry, "a", "timeout"), r#""3s""#);
}

#[test]
fn a_panic_in_preparing_is_one_failed_reload() {
    let (rig, mut versions) = (Rig::new(), 0);
    let prepare = move |config| {
        versions += 1;
        assert_ne!(versions, 2);
        Ok(config)
    };
    rig.registry.watch_with(&rig.path, prepare).unwrap();
    rig.expect_version(1);
    rig.write(&version(2));
    rig.expect_failure("panicked");
    rig.write(&version(3));
    rig.expect_version(3);
}

#[test]
fn a_file_that_is_bad_at_the_start_is_an_error() {
    let rig = Rig::new();
    rig.write("[polices]");
    assert_mentions(rig.registry.watch(&rig.path).unwrap_err(), &["resilience.toml", "`policies`"]);
}

#[test]
fn stopping_or_watching_again_ends_the_thread() {
    let rig = Rig::new();
    // The channel closes when the thread drops its closure.
    let watch = || {
        let (alive, ended) = mpsc::channel::<()>();
        let prepare = move |config: Config| {
            let _alive = &alive;
            Ok(config)
        };
        (rig.registry.watch_with(&rig.path, prepare).unwrap(), ended)
    };
    let ((first, first_ended), (second, second_ended)) = (watch(), watch());
    rig.expect_version(1);
    assert_eq!(first_ended.recv_timeout(secs(60)), Err(RecvTimeoutError::Disconnected));

    first.stop();
    rig.write(&version(2));
    rig.expect_version(2);

    second.stop();
    rig.write(&version(3));
    assert_eq!(second_ended.recv_timeout(secs(60)), Err(RecvTimeoutError::Disconnected));
    assert_eq!(value(&rig.registry, "a", "max_keys"), "2");
}
