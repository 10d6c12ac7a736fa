//! The background task: one round of exchanges after another, on one connection.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use redis::aio::ConnectionLike;
use redis::{RedisError, RedisResult};
use tokio::task::JoinSet;
use tokio::time::{self, MissedTickBehavior};

use super::circuit::CircuitLink;
use super::exchange::{PERIOD, TIMEOUT, describe, in_time};
use super::quota::QuotaLink;
use crate::mechanism::keyed::{Keyed, State};
use crate::registry::FleetLink;

/// A connection can need several round trips, and TLS.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// What ties one shared state to Redis.
pub(super) trait Link: Send + 'static {
    type State: State;

    fn new(state: Arc<Keyed<Self::State>>, instance: &Instance) -> Self;

    fn exchange(
        &mut self,
        connection: &mut (impl ConnectionLike + Send),
    ) -> impl Future<Output = RedisResult<()>> + Send;

    /// Tells the state that an exchange has failed.
    fn go_alone(&mut self);
}

/// A registry, as one member of a fleet.
pub(super) struct Instance {
    registry: FleetLink,
    pub prefix: String,
    pub expected: u32,
}

/// The links of one kind, by the address of their state, which they keep alive.
struct Links<L>(HashMap<usize, L>);

#[derive(Default)]
struct Round {
    answered: bool,
    error: Option<RedisError>,
}

impl Instance {
    pub fn new(registry: FleetLink, prefix: &str, expected: u32) -> Self {
        Self { registry, prefix: prefix.to_owned(), expected }
    }

    pub async fn run<C, F>(self, connect: impl Fn() -> F)
    where
        C: ConnectionLike + Clone + Send + 'static,
        F: Future<Output = RedisResult<C>>,
    {
        let (mut circuits, mut quotas) = (Links::<CircuitLink>(HashMap::new()), Links::<QuotaLink>(HashMap::new()));
        let (mut connection, mut was_well) = (None, None);
        let mut ticks = time::interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let connected = match connection.take() {
                Some(connection) => Ok(connection),
                None => in_time(CONNECT_TIMEOUT, connect()).await,
            };
            let Some((shared_circuits, shared_limits)) = self.registry.shared_states() else { return };
            circuits.match_up(shared_circuits, &self);
            quotas.match_up(shared_limits, &self);

            let mut round = Round::default();
            match connected {
                Ok(mut open) => {
                    let exchanges = (circuits.start(&open), quotas.start(&open));
                    circuits.finish(exchanges.0, &mut round).await;
                    quotas.finish(exchanges.1, &mut round).await;
                    if !round.answered && round.error.is_none() {
                        round.note(in_time(TIMEOUT, redis::cmd("PING").exec_async(&mut open)).await);
                    }
                    // After a failover the old server may still answer, but only with errors.
                    connection = round.answered.then_some(open);
                }
                Err(error) => round.note(Err(error)),
            }
            self.registry.set_reachable(round.answered);
            if was_well.replace(round.error.is_none()) != Some(round.error.is_none()) {
                self.log(round.error.as_ref());
            }
        }
    }

    fn log(&self, error: Option<&RedisError>) {
        let prefix = &self.prefix;
        match error.map(describe) {
            Some(error) => tracing::warn!(?prefix, error, "no answer from Redis; shared state is on its own"),
            None => tracing::info!(?prefix, "sharing state through Redis"),
        }
    }
}

impl<L: Link> Links<L> {
    fn match_up(&mut self, states: Vec<Arc<Keyed<L::State>>>, instance: &Instance) {
        let mut old = std::mem::take(&mut self.0);
        for state in states {
            let address = Arc::as_ptr(&state).addr();
            self.0.insert(address, old.remove(&address).unwrap_or_else(|| L::new(state, instance)));
        }
        old.values_mut().for_each(L::go_alone);
    }

    /// Side by side, so that a round takes one round trip. Each link leaves with its exchange.
    fn start<C>(&mut self, connection: &C) -> JoinSet<(usize, L, RedisResult<()>)>
    where
        C: ConnectionLike + Clone + Send + 'static,
    {
        let exchange = |(address, mut link): (usize, L)| {
            let mut connection = connection.clone();
            async move {
                let result = link.exchange(&mut connection).await.inspect_err(|_| link.go_alone());
                (address, link, result)
            }
        };
        self.0.drain().map(exchange).collect()
    }

    async fn finish(&mut self, mut exchanges: JoinSet<(usize, L, RedisResult<()>)>, round: &mut Round) {
        while let Some(ended) = exchanges.join_next().await {
            if let Ok((address, link, result)) = ended {
                self.0.insert(address, link);
                round.note(result);
            }
        }
    }
}

impl Round {
    fn note(&mut self, result: RedisResult<()>) {
        match result {
            Ok(()) => self.answered = true,
            Err(error) => self.error = Some(error),
        }
    }
}
