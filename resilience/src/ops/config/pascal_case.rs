//! The `Resilience` section of a .NET-style settings file, read as `defaults`.

use std::time::Duration;

use super::reader::{Reader, add};
use super::tree::Tree;
use crate::base::error::Error;
use crate::options::{Group, Key, Options, Origin};

pub(super) const SECTION: &str = "Resilience";

const JITTER: Key = Group::Retry.key("jitter");
const USE_JITTER: &str = "UseJitter";

const BLOCKS: [(&str, &[(&str, Key)]); 3] = [
    (
        "CircuitBreaker",
        &[
            ("FailureThreshold", Group::Circuit.key("failure_count")),
            ("SamplingDuration", Group::Circuit.key("window")),
            ("BreakDuration", Group::Circuit.key("open_for")),
            ("MinimumThroughput", Group::Circuit.key("min_calls")),
            ("FailureRatioThreshold", Group::Circuit.key("failure_ratio")),
            ("FailureStatusCodes", Group::Http.key("failure_statuses")),
        ],
    ),
    (
        "Retry",
        &[
            ("MaxRetries", Group::Retry.key("max")),
            ("InitialDelay", Group::Retry.key("delay")),
            ("MaxDelay", Group::Retry.key("max_delay")),
            ("BackoffMultiplier", Group::Retry.key("multiplier")),
            ("MaxJitterPercent", JITTER),
            (USE_JITTER, JITTER),
            ("RetryableStatusCodes", Group::Http.key("retry_statuses")),
        ],
    ),
    (
        "Bulkhead",
        &[
            ("MaxConcurrency", Group::Bulkhead.key("concurrency")),
            ("MaxQueueSize", Group::Bulkhead.key("queue")),
            ("QueueTimeout", Group::Bulkhead.key("max_wait")),
        ],
    ),
];

pub(super) fn read(section: &Tree, source: &Origin) -> Result<Options, Error> {
    let (mut reader, mut defaults) = (Reader::new(source), Options::default());
    reader.each(&[SECTION], section, |reader, block, tree| {
        let Some((_, keys)) = BLOCKS.iter().find(|(name, _)| *name == block) else {
            return reader.unknown(&[SECTION, block], "section", &BLOCKS.map(|(name, _)| name));
        };
        // Keys come in alphabetical order, so `UseJitter: false` has the last word over `MaxJitterPercent`.
        reader.each(&[SECTION, block], tree, |reader, word, value| {
            let path = [SECTION, block, word];
            let Some((_, key)) = keys.iter().find(|(name, _)| *name == word) else {
                return reader.unknown(&path, "option", &Vec::from_iter(keys.iter().map(|(name, _)| *name)));
            };
            let value = match (word, typed(value)) {
                (USE_JITTER, Tree::Flag(true)) => return,
                (USE_JITTER, Tree::Flag(false)) => Tree::Whole(0),
                (USE_JITTER, _) => return reader.complain(&path, &format!("must be true or false, but is {value}")),
                (_, value) => value,
            };
            let origin = reader.origin(&path, Origin::Defaults);
            if let Err(problem) = add(&mut defaults, key.group, key.spec().name, &value, &origin) {
                reader.complain(&path, &problem);
            }
        });
    });
    reader.finish().map(|()| defaults)
}

/// To .NET every setting is text, so its files may quote numbers and flags too.
fn typed(value: &Tree) -> Tree {
    match value {
        Tree::List(items) => Tree::List(items.iter().map(typed).collect()),
        Tree::Text(text) => (time_span(text).map(|span| Tree::Text(humantime::format_duration(span).to_string())))
            .or_else(|| text.parse().ok().map(Tree::Number))
            .or_else(|| text.to_ascii_lowercase().parse().ok().map(Tree::Flag))
            .unwrap_or_else(|| value.clone()),
        _ => value.clone(),
    }
}

/// Reads `[days.]hours:minutes:seconds[.fraction]`.
fn time_span(text: &str) -> Option<Duration> {
    let (hours, rest) = text.split_once(':')?;
    let (minutes, seconds) = rest.split_once(':')?;
    let (days, hours) = hours.split_once('.').unwrap_or(("0", hours));
    let [days, hours, minutes] = [days, hours, minutes].map(|part| part.parse::<u32>().ok());
    // .NET reads "24:00:00" as 24 days, which nobody means.
    let (days, hours, minutes) = (days?, hours.filter(|hours| *hours < 24)?, minutes.filter(|minutes| *minutes < 60)?);
    seconds.parse::<f64>().ok().filter(|seconds| *seconds < 60.0)?;
    humantime::parse_duration(&format!("{days}d {hours}h {minutes}m {seconds}s")).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_time_span_runs_over_into_the_next() {
        assert_eq!(time_span("1.23:59:59.5"), Some(Duration::from_hours(48) - Duration::from_millis(500)));
        assert_eq!(["24:00:00", "00:60:00", "00:00:60"].map(time_span), [None; 3]);
    }
}
