//! How the drills are scored, and their targets.

use crate::client::{Client, untuned};
use crate::record::{Record, Second};
use crate::rules::PEERS;
use crate::world::World;

/// The best peer's total harm must be at least this many times ours.
pub const LEAD: f64 = 3.0;

/// Ours, and then the peers.
pub fn contenders() -> Vec<Client> {
    [Client::Ours(untuned().into(), 1)].into_iter().chain(PEERS.map(Client::Peer)).collect()
}

/// What a client let through, in seconds of the usual traffic.
#[derive(Clone, Copy, Debug, Default)]
pub struct Harm {
    /// Calls that could have been served and were not.
    pub lost: f64,
    /// Requests that were never usefully answered.
    pub wasted: f64,
}

impl Harm {
    /// The harm of one run.
    pub fn of(world: &World, record: &Record) -> Self {
        let usual = world.at(0.0).rate;
        let lost = (record.servable - record.sum(record.whole(), Second::served)).max(0.0);
        Self { lost: lost / usual, wasted: record.wasted as f64 / usual }
    }

    /// The mean harm of a client over some runs.
    pub fn mean(worlds: &[World], client: &Client) -> Self {
        let count = worlds.len() as f64;
        worlds.iter().map(|world| Self::of(world, &world.run(client))).fold(Self::default(), |mean, harm| Self {
            lost: mean.lost + harm.lost / count,
            wasted: mean.wasted + harm.wasted / count,
        })
    }

    /// Lost and wasted together.
    pub fn total(self) -> f64 {
        self.lost + self.wasted
    }
}

/// The total harm of each contender, in one row or in all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// The library's.
    pub ours: f64,
    /// In the order of [`PEERS`].
    pub peers: [f64; PEERS.len()],
}

impl Score {
    /// Adds a row to a total.
    pub fn add(&mut self, row: Self) {
        self.ours += row.ours;
        self.peers.iter_mut().zip(row.peers).for_each(|(sum, harm)| *sum += harm);
    }

    /// The best peer's harm, as a multiple of ours.
    pub fn lead(&self) -> f64 {
        self.best_peer() / self.ours
    }

    /// Whether a total meets its target.
    pub fn leads(&self) -> bool {
        self.lead() >= LEAD
    }

    /// Whether a row misses its target, which leaves a margin for luck.
    pub fn is_behind(&self) -> bool {
        self.ours > 1.25 * self.best_peer() + 2.0
    }

    fn best_peer(&self) -> f64 {
        self.peers.into_iter().fold(f64::INFINITY, f64::min)
    }
}
