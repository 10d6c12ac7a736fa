//! Tells the owner of a Polly or resilience4j settings file that we refuse where to read on.

use super::limits::MAX_BYTES;
use crate::base::error::Error;

const ADVICE: &str =
    "it looks like settings for Polly or resilience4j: docs/reference/other-libraries.md has each option's name here";

/// Their words, in lower case and without hyphens. Ours have underscores, and so never match.
const WORDS: [&str; 22] = [
    "resilience4j",
    "failureratethreshold",
    "slidingwindowsize",
    "waitdurationinopenstate",
    "maxconcurrentcalls",
    "limitforperiod",
    "maxattempts",
    "\"polly\":",
    "maxretryattempts",
    "backofftype",
    "failureratio",
    "minimumthroughput",
    "samplingduration",
    "breakduration",
    "attempttimeout",
    "totalrequesttimeout",
    "maxhedgedattempts",
    "permitlimit",
    "retrycount",
    "durationofbreak",
    "allowedbeforebreaking",
    "maxparallelization",
];

/// It reads the text and not the tree, since such a file may not even parse.
pub(super) fn advise(error: Error, text: &str) -> Error {
    let text = text[..text.floor_char_boundary(MAX_BYTES)].to_ascii_lowercase().replace('-', "");
    if WORDS.iter().any(|word| text.contains(word)) { error.with_advice(ADVICE) } else { error }
}
