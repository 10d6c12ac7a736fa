//! The background task: one round of exchanges after another, on one connection.

use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use redis::aio::ConnectionLike;
use redis::{RedisError, RedisResult};
use tokio::time::{self, MissedTickBehavior};

use super::circuit::CircuitLink;
use super::exchange::{PERIOD, TIMEOUT, in_time};
use super::links::{Instance, Link, Links};
use super::quota::QuotaLink;
use super::round::{Fault, Round, describe};
use crate::registry::{FleetLink, TaskHealth};
use crate::runtime::clock::{self, Time};

/// A connection can need several round trips, and TLS.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest wait before connecting again to a server that turns us away.
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// While the server is out of reach, names try it in every round, and keys only this often.
const KEYS_TRY_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Task<C> {
    instance: Instance,
    circuits: Links<CircuitLink>,
    quotas: Links<QuotaLink>,
    registry: FleetLink,
    connection: Option<C>,
    /// The wait after the next connection that comes to nothing.
    backoff: Duration,
    next_connect: Time,
    next_keys: Time,
    is_reachable: bool,
    /// Whether the last round that tried anything had no error.
    was_well: Option<bool>,
    /// Set by a first error, so that idle names find out whether it is theirs too.
    hurry: bool,
}

impl<C: ConnectionLike + Clone + Send> Task<C> {
    pub fn new(registry: FleetLink, instance: Instance) -> Self {
        Self {
            instance,
            circuits: Links::new(),
            quotas: Links::new(),
            registry,
            connection: None,
            backoff: Duration::ZERO,
            next_connect: Time::MIN,
            next_keys: Time::MIN,
            is_reachable: false,
            was_well: None,
            hurry: false,
        }
    }

    /// Ends when the registry is gone. The user's code that connects, or a connection of theirs, may panic.
    pub async fn run<F: Future<Output = RedisResult<C>>>(mut self, mut connect: impl FnMut() -> F) {
        let mut ticks = time::interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            match AssertUnwindSafe(self.step(&mut connect)).catch_unwind().await {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => return,
                Err(_) => {
                    self.disconnect(None);
                    self.set_reachable(false);
                    self.was_well = Some(false);
                    self.registry.set_health(TaskHealth::Panicked);
                }
            }
        }
    }

    async fn step<F: Future<Output = RedisResult<C>>>(&mut self, connect: &mut impl FnMut() -> F) -> ControlFlow<()> {
        let mut round = Round::default();
        if self.connection.is_none() && clock::now() >= self.next_connect {
            match in_time(CONNECT_TIMEOUT, connect()).await {
                Ok(connection) => self.connection = Some(connection),
                Err(error) => {
                    self.disconnect(Some(&error));
                    round.error = Some(error);
                }
            }
        }
        let Some((circuits, limits)) = self.registry.shared_states() else { return ControlFlow::Break(()) };
        self.circuits.match_up(circuits, &self.instance);
        self.quotas.match_up(limits, &self.instance);

        let now = clock::now();
        let with_keys = self.is_reachable || now >= self.next_keys;
        if with_keys {
            self.next_keys = now + KEYS_TRY_EVERY;
        }
        let some_are_in_sync = self.some_are_in_sync();
        let hurry = std::mem::take(&mut self.hurry) || !self.is_reachable;
        let due: Vec<_> =
            self.circuits.due(now, hurry, with_keys).chain(self.quotas.due(now, hurry, with_keys)).collect();
        match self.connection.clone() {
            Some(connection) if some_are_in_sync || !due.is_empty() => round.exchange(due, connection).await,
            Some(mut connection) => round.note(in_time(TIMEOUT, redis::cmd("PING").exec_async(&mut connection)).await),
            None => due.into_iter().for_each(|exchange| exchange.link.go_alone()),
        }
        self.conclude(&round);
        ControlFlow::Continue(())
    }

    fn some_are_in_sync(&self) -> bool {
        self.circuits.names().chain(self.quotas.names()).any(Link::is_in_sync)
    }

    fn conclude(&mut self, round: &Round) {
        let is_reachable = self.connection.is_some() && (round.answered || self.some_are_in_sync());
        let is_broken = match round.fault() {
            Some(Fault::Demoted) => true,
            Some(Fault::Connection) => {
                !is_reachable || round.error.as_ref().is_some_and(RedisError::is_connection_dropped)
            }
            _ => false,
        };
        if is_broken && self.connection.is_some() {
            self.disconnect(round.error.as_ref());
        } else if round.answered {
            self.backoff = Duration::ZERO;
        }
        self.set_reachable(is_reachable);

        let is_well = round.error.is_none();
        if (round.answered || !is_well) && self.was_well.replace(is_well) != Some(is_well) {
            self.hurry = !is_well;
            self.log(round.error.as_ref());
        }
    }

    /// A server that is not there is tried in every round, which costs it nothing and brings all instances back together.
    fn disconnect(&mut self, error: Option<&RedisError>) {
        self.connection = None;
        if !error.is_some_and(|error| error.is_connection_refusal() || error.is_timeout()) {
            self.next_connect = clock::now() + self.backoff;
            self.backoff = (3 * self.backoff.max(PERIOD)).min(LONGEST_BACKOFF);
        }
    }

    fn set_reachable(&mut self, is_reachable: bool) {
        self.registry.set_reachable(is_reachable);
        match (std::mem::replace(&mut self.is_reachable, is_reachable), is_reachable) {
            (false, true) => self.registry.set_health(TaskHealth::Running),
            (true, false) => {
                self.circuits.go_alone();
                self.quotas.go_alone();
            }
            _ => {}
        }
    }

    fn log(&self, error: Option<&RedisError>) {
        let prefix = &self.instance.prefix;
        match error.map(describe) {
            Some(error) => tracing::warn!(?prefix, error, "no answer from Redis; shared state is on its own"),
            None => tracing::info!(?prefix, "sharing state through Redis"),
        }
    }
}
