//! What a response's headers say about the next request: how long to wait, and whether to send it at all.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};
use sfv::{Dictionary, List, ListEntry, Parser};

use crate::adapters::http::http_kind;
use crate::base::classify::Verdict;
use crate::options::HttpSettings;

/// Pairs of headers: what is left of a quota, and when it is renewed.
const QUOTAS: [(&str, &str); 5] = [
    ("x-ratelimit-remaining", "x-ratelimit-reset"),
    ("x-rate-limit-remaining", "x-rate-limit-reset"),
    ("ratelimit-remaining", "ratelimit-reset"),
    ("x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"),
    ("x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"),
];

/// 31 years. No quota lasts so long, so a larger number is a Unix time.
const LEAST_UNIX_TIME: Duration = Duration::from_secs(1_000_000_000);

/// The verdict on a response's head, with its hint.
#[inline]
pub(super) fn judge(rules: &HttpSettings, status: StatusCode, headers: &HeaderMap) -> Verdict {
    let verdict = rules.judge(status);
    if verdict.is_success() {
        return verdict;
    }
    judge_failure(rules, verdict, status, Headers(headers)).of_kind(http_kind(status))
}

fn judge_failure(rules: &HttpSettings, verdict: Verdict, status: StatusCode, headers: Headers<'_>) -> Verdict {
    let hint = headers.retry_after().or_else(|| headers.spent_quota(status == StatusCode::TOO_MANY_REQUESTS));
    if verdict != Verdict::permanent() {
        headers.amend(verdict, hint)
    } else if hint.is_some() && matches!(status, StatusCode::FORBIDDEN | StatusCode::PAYLOAD_TOO_LARGE) {
        // With a wait, these two mean "not now": GitHub throttles with 403, and RFC 9110 says so of 413.
        headers.amend(rules.judge(StatusCode::TOO_MANY_REQUESTS), hint)
    } else {
        verdict
    }
}

/// The verdict on a 409 that is to be retried.
pub(super) fn judge_conflict(headers: &HeaderMap) -> Verdict {
    Headers(headers).amend(Verdict::conflict(), Headers(headers).retry_after()).of_kind(http_kind(StatusCode::CONFLICT))
}

/// The time until a quota is renewed, if this response took the last of it.
pub(super) fn spent_quota(headers: &HeaderMap) -> Option<Duration> {
    Headers(headers).spent_quota(false)
}

#[derive(Clone, Copy)]
struct Headers<'a>(&'a HeaderMap);

impl<'a> Headers<'a> {
    fn text(self, name: &str) -> Option<&'a str> {
        Some(self.0.get(name)?.to_str().ok()?.trim())
    }

    /// Adds the hint to a verdict that is no answer, and takes away the retry if the server forbids one.
    fn amend(self, mut verdict: Verdict, hint: Option<Duration>) -> Verdict {
        if self.text("x-should-retry").is_some_and(|should| should.eq_ignore_ascii_case("false")) {
            verdict = if verdict.is_failure() { Verdict::fatal() } else { Verdict::uncounted() };
        }
        hint.map_or(verdict, |hint| verdict.retry_after(hint))
    }

    /// The exact headers come first, since a server that sends both rounds `Retry-After`.
    fn retry_after(self) -> Option<Duration> {
        let millis = |name| Some(seconds(self.text(name)?)? / 1_000);
        millis("retry-after-ms").or_else(|| millis("x-ms-retry-after-ms")).or_else(|| {
            let text = self.text("retry-after")?;
            seconds(text).or_else(|| self.until(httpdate::parse_http_date(text).ok()?))
        })
    }

    /// The longest wait for a quota of which nothing is left. A 429 need not say that nothing is.
    fn spent_quota(self, is_throttled: bool) -> Option<Duration> {
        let is_spent =
            |remaining| self.text(remaining).map_or(is_throttled, |left| seconds(left) == Some(Duration::ZERO));
        let pairs = QUOTAS.into_iter().filter(|(remaining, _)| is_spent(remaining));
        let fields = self.0.get_all("ratelimit").iter().filter_map(|field| spent_in_field(field.as_bytes()));
        pairs.filter_map(|(_, reset)| self.reset(self.text(reset)?)).chain(fields).max()
    }

    /// Servers disagree: it is seconds from now, a Unix time in seconds or milliseconds, `6m0s`, or a date.
    fn reset(self, text: &str) -> Option<Duration> {
        let time = match seconds(text).or_else(|| humantime::parse_duration(text).ok()) {
            Some(wait) if wait < LEAST_UNIX_TIME => return Some(wait),
            Some(time) if time < LEAST_UNIX_TIME * 1_000 => SystemTime::UNIX_EPOCH.checked_add(time)?,
            Some(time) => SystemTime::UNIX_EPOCH.checked_add(time / 1_000)?,
            None => httpdate::parse_http_date(text).ok().or_else(|| humantime::parse_rfc3339(text).ok())?,
        };
        Some(self.until(time).unwrap_or_default())
    }

    /// By the server's own clock, where the response tells it.
    fn until(self, time: SystemTime) -> Option<Duration> {
        let now = self.text("date").and_then(|date| httpdate::parse_http_date(date).ok());
        time.duration_since(now.unwrap_or_else(SystemTime::now)).ok()
    }
}

/// A plain decimal number. One that is too large to hold still means "not soon".
fn seconds(text: &str) -> Option<Duration> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    Some(Duration::try_from_secs_f64(text.parse().ok().filter(|_| is_plain)?).unwrap_or(Duration::MAX))
}

/// The IETF's `RateLimit`: a list such as `"daily";r=0;t=30`, or in earlier drafts `limit=9, remaining=0, reset=30`.
fn spent_in_field(field: &[u8]) -> Option<Duration> {
    let number = |item: Option<&sfv::BareItem>| u64::try_from(item?.as_integer()?).ok();
    let wait =
        |remaining: Option<u64>, reset: Option<u64>| reset.filter(|_| remaining == Some(0)).map(Duration::from_secs);
    fn item(entry: &ListEntry) -> Option<&sfv::Item> {
        if let ListEntry::Item(item) = entry { Some(item) } else { None }
    }
    if let Ok(quotas) = Parser::new(field).parse::<List>() {
        let parameters = quotas.iter().filter_map(item).map(|quota| &quota.params);
        return parameters.filter_map(|quota| wait(number(quota.get("r")), number(quota.get("t")))).max();
    }
    let quota: Dictionary = Parser::new(field).parse().ok()?;
    let member = |name: &str| number(Some(&item(quota.get(name)?)?.bare_item));
    wait(member("remaining"), member("reset"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 784,111,770 s after 1970.
    const THEN: &str = "date: Sun, 06 Nov 1994 08:49:30 GMT";
    /// 1,700,000,000 s after 1970.
    const LATER: &str = "date: Tue, 14 Nov 2023 22:13:20 GMT";

    fn hint(status: u16, lines: &[&str]) -> Option<Duration> {
        let header =
            |line: &&str| line.split_once(':').map(|(n, v)| (n.parse().unwrap(), v.as_bytes().try_into().unwrap()));
        judge(HttpSettings::built_in(), status.try_into().unwrap(), &lines.iter().filter_map(header).collect()).hint()
    }

    fn millis(millis: u64) -> Option<Duration> {
        Some(Duration::from_millis(millis))
    }

    #[test]
    fn seconds_are_a_hint_however_many_or_few() {
        assert_eq!(hint(503, &["retry-after: 120 "]), millis(120_000));
        assert_eq!(hint(503, &["retry-after: 1.5"]), millis(1_500));
        assert_eq!(hint(503, &[&format!("retry-after: {}", "9".repeat(400))]), Some(Duration::MAX));
    }

    #[test]
    fn milliseconds_come_before_seconds_and_seconds_before_a_quota() {
        let all = ["retry-after-ms: 250", "x-ms-retry-after-ms: 500", "retry-after: 1", "x-ratelimit-reset: 2"];
        for (first, expected) in [250, 500, 1_000, 2_000].into_iter().enumerate() {
            assert_eq!(hint(429, &all[first..]), millis(expected));
        }
        assert_eq!(hint(429, &["retry-after-ms: soon", "retry-after: 1"]), millis(1_000));
    }

    #[test]
    fn a_date_in_any_format_is_measured_against_the_servers_clock() {
        for date in ["Sun, 06 Nov 1994 08:49:37 GMT", "Sunday, 06-Nov-94 08:49:37 GMT", "Sun Nov  6 08:49:37 1994"] {
            assert_eq!(hint(503, &[&format!("retry-after: {date}"), THEN]), millis(7_000));
        }
    }

    #[test]
    fn without_the_servers_clock_a_date_is_measured_against_ours() {
        let in_an_hour = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3600));
        let hint = hint(503, &[&format!("retry-after: {in_an_hour}"), "date: junk"]);
        assert!((3000..=3600).contains(&hint.unwrap().as_secs()));
    }

    #[test]
    fn junk_and_the_past_are_no_hint() {
        for junk in ["", "soon", "-1", "+1", ".", "1.2.3", "inf", "NaN", "1e9", "1, 2", "é"] {
            for name in ["retry-after", "retry-after-ms", "x-ratelimit-reset", "ratelimit"] {
                assert_eq!(hint(429, &[&format!("{name}: {junk}")]), None, "{name}: {junk}");
            }
        }
        assert_eq!(hint(503, &["retry-after: Sun, 06 Nov 1994 08:49:37 GMT"]), None);
    }

    #[test]
    fn a_quotas_reset_is_a_hint_in_any_spelling_but_only_once_it_is_spent() {
        let dates = ["Tue, 14 Nov 2023 22:14:50 GMT", "2023-11-14T22:14:50Z"];
        for reset in ["90", "1m30s", "1700000090", "1700000090000"].into_iter().chain(dates) {
            for (remaining, name) in QUOTAS {
                let reset = format!("{name}: {reset}");
                let with_left = |status, left| hint(status, &[&reset, &format!("{remaining}: {left}"), LATER]);
                assert_eq!([with_left(403, 0), with_left(429, 0)], [millis(90_000); 2], "{reset}");
                assert_eq!([with_left(403, 1), with_left(429, 1), hint(503, &[&reset, LATER])], [None; 3], "{reset}");
            }
        }
    }

    #[test]
    fn the_ratelimit_field_gives_the_longest_wait_of_its_spent_quotas() {
        for (lines, expected) in [
            (&[r#"ratelimit: "burst";r=0;t=2, "a;r=0;t=99";r=0;t=30, "daily";r=7;t=900"#][..], millis(30_000)),
            (&["ratelimit: burst;r=0;t=2", "ratelimit: hourly;r=0;t=60;pk=:YQ==:"], millis(60_000)),
            (&["ratelimit: limit=100, remaining=0, reset=5"], millis(5_000)),
            (&["ratelimit: limit=100, remaining=1, reset=5"], None),
            (&["ratelimit: a;r=0, b;t=5, c;r=0;t=-1, (d);r=0;t=5"], None),
        ] {
            assert_eq!(hint(429, lines), expected, "{lines:?}");
        }
    }
}
