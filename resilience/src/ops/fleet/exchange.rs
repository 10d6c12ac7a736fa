//! What every exchange with Redis has in common: its timing, its key and the form of its arguments.

use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{ErrorKind, FromRedisValue, RedisResult, Script, ScriptInvocation, ToRedisArgs};

/// The time between exchanges. News takes two of them to get from one instance to another.
pub(super) const PERIOD: Duration = Duration::from_millis(200);
/// An exchange that takes longer has failed.
pub(super) const TIMEOUT: Duration = Duration::from_millis(500);
/// A state that hears nothing for this long, not even of a failure, is on its own: the task is not being run.
pub(super) const LAPSE: Duration = Duration::from_secs(2);

/// Changes with the stored format, so that instances which disagree on it don't meet.
const VERSION: u32 = 1;

/// One instance's line to one shared state.
pub(super) struct Line {
    /// A script uses no other key, so a cluster may put each in any slot.
    key: String,
    instance: String,
    serial: u64,
}

impl Line {
    pub fn new(prefix: &str, kind: &str, name: &str) -> Self {
        // Not from a generator that a seed or a fork could make two instances agree on.
        let instance = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
        Self { key: format!("{prefix}:v{VERSION}:{kind}:{name}"), instance: format!("{instance:016x}"), serial: 0 }
    }

    pub fn request(&mut self, script: &'static Script, text: &str) -> Request {
        self.serial += 1;
        let mut invocation = script.key(&self.key);
        invocation.arg(&self.instance).arg(text);
        Request(invocation).with("serial", self.serial)
    }
}

/// A report, which the script reads as a table of named numbers.
pub(super) struct Request(ScriptInvocation<'static>);

impl Request {
    pub fn with(mut self, name: &str, number: impl ToRedisArgs) -> Self {
        self.0.arg(name).arg(number);
        self
    }

    pub async fn send<R: FromRedisValue>(self, connection: &mut impl ConnectionLike) -> RedisResult<R> {
        in_time(TIMEOUT, self.0.invoke_async(connection)).await
    }
}

pub(super) async fn in_time<R>(limit: Duration, exchange: impl Future<Output = RedisResult<R>>) -> RedisResult<R> {
    tokio::time::timeout(limit, exchange).await.map_err(std::io::Error::from)?
}

/// What went wrong, without the server's own words, which can quote a password back.
pub(super) fn describe(error: &redis::RedisError) -> String {
    match (error.kind(), error.code()) {
        (ErrorKind::Io, _) => error.to_string(),
        (_, Some(code)) => format!("the server answered {code}"),
        (_, None) => error.category().to_owned(),
    }
}
