//! What has happened lately. It is read from the stream only when someone asks, so no task is needed.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::SystemTime;

use axum::Json;
use serde_json::{Value, json};

use super::{Admin, State, circuits, overrides};
use crate::base::event::{Cause, Event, Interest};
use crate::base::failures::{Detail, RecentFailures, Switches};
use crate::ops::telemetry::{EventStream, Record};
use crate::registry::Registry;
use crate::registry::{Ended, Ending};
use crate::runtime::sync::Mutex;

/// Those of keys are kept apart, so that a thousand of them do not hide the rest.
const KEPT: [usize; 2] = [100, 10];

pub(super) struct Recent(Mutex<(EventStream, [VecDeque<Record>; 2])>);

impl Recent {
    pub fn new(registry: &Registry) -> Self {
        // A minute of probes would push out the opening that explains them, and a force is told once, not for each key.
        let is_kept = |event: &Event| {
            !event.is_probing()
                && !matches!(event, Event::StateChanged { keyed: true, cause: Cause::Forced | Cause::Reset, .. })
        };
        let stream = EventStream::new(registry.context(), Interest::Changes, is_kept);
        Self(Mutex::new((stream, Default::default())))
    }

    fn records(&self) -> Vec<Record> {
        let (stream, kept) = &mut *self.0.lock();
        // What the stream has lost is older than all that is kept here. The bound is for a flood that does not end.
        for record in std::iter::from_fn(|| stream.try_recv()).take(4 * EventStream::CAPACITY).flatten() {
            let queue = usize::from(matches!(record.event, Event::StateChanged { keyed: true, .. }));
            if kept[queue].len() == KEPT[queue] {
                kept[queue].pop_front();
            }
            kept[queue].push_back(record);
        }
        kept.iter().flatten().cloned().collect()
    }
}

pub(super) async fn list(admin: State) -> Json<Value> {
    Json(recent(&admin))
}

/// Newest first.
pub(super) fn recent(admin: &Admin) -> Value {
    let switches = &admin.registry.context().switches;
    let records =
        admin.recent.records().into_iter().filter_map(|record| Some((record.at, describe(&record.event, switches)?)));
    let ended = admin.registry.ended_overrides().into_iter().map(|ended| (ended.at, describe_end(&ended)));
    let mut events: Vec<(SystemTime, Value)> = records.chain(ended).rev().collect();
    events.sort_by_key(|(at, _)| Reverse(*at));
    let stamp = |(at, mut event): (SystemTime, Value)| {
        event["at"] = timestamp(at).into();
        event
    };
    events.into_iter().map(stamp).collect()
}

pub(super) fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

fn describe(event: &Event, switches: &Switches) -> Option<Value> {
    Some(match event {
        Event::StateChanged { circuit, from, to, cause, keyed, key, failures, reason } => json!({
            "event": "state_changed",
            "circuit": **circuit,
            "from": from.as_str(),
            "to": to.as_str(),
            "cause": cause.as_str(),
            "keyed": keyed,
            "key": switches.show(Detail::Keys, key).as_deref(),
            "recent_failures": circuits::failures(&RecentFailures {
                kinds: failures.kinds.clone(),
                last_error: switches.show(Detail::ErrorText, &failures.last_error),
                last_key: switches.show(Detail::Keys, &failures.last_key),
            }),
            "reason": reason.as_deref(),
        }),
        Event::Reloaded { source, changes } => json!({ "event": "reloaded", "source": **source, "changes": changes }),
        Event::ReloadFailed { source, error } => {
            json!({ "event": "reload_failed", "source": **source, "error": error.to_string() })
        }
        _ => return None,
    })
}

fn describe_end(Ended { entry, how, .. }: &Ended) -> Value {
    let (how, error) = match how {
        Ending::Expired => ("expired", None),
        Ending::Withdrawn => ("withdrawn", None),
        Ending::Dropped(error) => ("dropped", Some(error.to_string())),
    };
    let mut entry = overrides::describe(entry);
    entry["seconds_left"] = 0.0.into();
    json!({ "event": "override_ended", "how": how, "override": entry, "error": error })
}
