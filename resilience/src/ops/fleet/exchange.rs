//! What every exchange with Redis has in common: its timing, its key, the form of its arguments and its batch.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{RedisResult, Script, ToRedisArgs, Value};

use crate::base::key::Digest;
use crate::runtime::clock::{self, millis};

/// The time between the exchanges of a busy state. News takes two of them to get from one instance to another.
pub(super) const PERIOD: Duration = Duration::from_millis(200);
/// A name is busy for this long after its last call, by when the demand that it reports has died away.
pub(super) const LINGER: Duration = Duration::from_millis(3500);
/// The longest that a key's calls go unreported while nothing is pressing.
pub(super) const KEY_PERIOD: Duration = Duration::from_secs(2);
/// A key that has had no call for this long is no longer exchanged.
pub(super) const REST_AFTER: Duration = Duration::from_secs(6);
/// An exchange that takes longer has failed.
pub(super) const TIMEOUT: Duration = Duration::from_millis(500);
/// A state that is this late in hearing anything, even of a failure, is on its own: the task is not being run.
pub(super) const LAPSE: Duration = Duration::from_secs(2);

/// An instance that has not reported on a name for this long has gone. Version 0.1.0 holds every instance to it.
const SILENCE: Duration = Duration::from_secs(3);
const KEY_SILENCE: Duration = REST_AFTER.saturating_add(SILENCE);
/// Changes with the stored format, so that instances which disagree on it don't meet.
const VERSION: u32 = 1;
/// The hash tags over which keys are spread. More suit a larger cluster, and fewer make fuller batches.
const TAGS: u8 = 16;

/// One instance's line to one shared state.
pub(super) struct Line {
    place: Arc<Place>,
    serial: u64,
}

struct Place {
    hash: String,
    /// A key's. A cluster has all hashes with one tag in one slot, so one script may use them all.
    tag: Option<u8>,
    member: u64,
}

/// Not from a generator that a seed or a fork could make two instances agree on.
pub(super) fn new_member() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

impl Line {
    pub fn new(prefix: &str, kind: &str, name: &str, key: Option<Digest>, member: u64) -> Self {
        let tag = key.map(|Digest(bytes)| bytes[0] % TAGS);
        let hash = match key.zip(tag) {
            Some((Digest(bytes), tag)) => {
                let key = bytes.map(|byte| format!("{byte:02x}")).concat();
                // The tag comes before any brace in the name.
                format!("{prefix}:v{VERSION}:key-{kind}:{{{tag}}}:{name}:{key}")
            }
            None => format!("{prefix}:v{VERSION}:{kind}:{name}"),
        };
        Self { place: Arc::new(Place { hash, tag, member }), serial: 0 }
    }

    pub fn is_for_key(&self) -> bool {
        self.place.tag.is_some()
    }

    /// That of the last report.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// For a script that takes only the hash.
    pub fn question(&self, script: &'static Script) -> Request {
        Request { script, place: self.place.clone(), names: Vec::new(), values: Vec::new() }
    }

    /// For a script that begins with `members.lua`.
    pub fn report(&mut self, script: &'static Script, text: &str) -> Request {
        // From the clock, so that a member's new line goes on above its last.
        self.serial = (self.serial + 1).max(clock::now().as_nanos() / 1_000_000);
        let values = vec![format!("{:016x}", self.place.member).into(), text.into()];
        (Request { values, ..self.question(script) })
            .with("serial", self.serial)
            .with("is_key", self.is_for_key())
            .with("silence", millis(if self.is_for_key() { KEY_SILENCE } else { SILENCE }))
    }
}

pub(super) struct Request {
    script: &'static Script,
    place: Arc<Place>,
    /// Those of a report's numbers. They are the same in all requests to one script.
    names: Vec<&'static str>,
    values: Vec<Vec<u8>>,
}

impl Request {
    pub fn with(mut self, name: &'static str, number: impl ToRedisArgs) -> Self {
        self.names.push(name);
        number.write_redis_args(&mut self.values);
        self
    }

    /// Equal for requests that can go in one batch. A name's goes alone, since its hash may be in any slot.
    pub fn batch(&self) -> Option<(usize, u8)> {
        Some((std::ptr::from_ref(self.script).addr(), self.place.tag?))
    }
}

/// Runs one script for a batch, which is not empty, and gives an answer for each request.
pub(super) async fn send(
    batch: Vec<&Request>,
    mut connection: impl ConnectionLike,
) -> RedisResult<Vec<RedisResult<Value>>> {
    let mut invocation = batch[0].script.prepare_invoke();
    invocation.arg(batch[0].names.join(" "));
    for request in &batch {
        invocation.key(&request.place.hash);
        request.values.iter().for_each(|value| _ = invocation.arg(&value[..]));
    }
    let answers: Vec<Value> = in_time(TIMEOUT, invocation.invoke_async(&mut connection)).await?;
    if answers.len() != batch.len() {
        return Err((redis::ErrorKind::UnexpectedReturnType, "the answers don't match the requests").into());
    }
    let read = |answer| match answer {
        Value::SimpleString(code) => Err(redis::make_extension_error(code, None)),
        answer => Ok(answer),
    };
    Ok(answers.into_iter().map(read).collect())
}

pub(super) async fn in_time<R>(limit: Duration, exchange: impl Future<Output = RedisResult<R>>) -> RedisResult<R> {
    tokio::time::timeout(limit, exchange).await.map_err(std::io::Error::from)?
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Request {
        pub fn number(&self, name: &str) -> f64 {
            let numbers = self.values[self.values.len() - self.names.len()..].iter();
            let (_, text) = self.names.iter().zip(numbers).find(|(known, _)| **known == name).unwrap();
            str::from_utf8(text).unwrap().parse().unwrap()
        }
    }

    static SCRIPT: std::sync::LazyLock<Script> = std::sync::LazyLock::new(|| Script::new(""));

    #[test]
    fn keys_are_spread_over_sixteen_tags_and_only_those_of_one_tag_share_a_batch() {
        let request =
            |key: Option<u8>| Line::new("app", "quota", "api", key.map(|byte| Digest([byte; 20])), 1).question(&SCRIPT);
        assert_eq!(request(None).place.hash, "app:v1:quota:api");
        assert_eq!(request(Some(0x23)).place.hash, format!("app:v1:key-quota:{{3}}:api:{}", "23".repeat(20)));
        let [name, one, alike, other] = [None, Some(0x23), Some(0x33), Some(0x24)].map(|key| request(key).batch());
        assert!(name.is_none() && one == alike && one != other);
    }

    #[test]
    fn serials_rise_with_each_report_and_begin_at_the_clocks_milliseconds() {
        let (millis, mut line) = (clock::now().as_nanos() / 1_000_000, Line::new("app", "quota", "api", None, 1));
        let serials = [(); 3].map(|()| line.report(&SCRIPT, "").number("serial") as u64);
        assert!((millis..millis + 60_000).contains(&serials[0]) && serials.is_sorted_by(|a, b| a < b));
        assert_eq!(line.serial(), serials[2]);
    }
}
