//! Prints what the policy does, from the registry's own counts and events.

use std::time::Instant;

use resilience::{CircuitState, Event};

use crate::inventory::Health;

pub struct Timeline {
    policy: &'static str,
    circuit: &'static str,
    start: Instant,
    /// Served, retried, failed and refused, as of the last line.
    counts: [u64; 4],
}

impl Timeline {
    pub fn start(policy: &'static str, circuit: &'static str) -> Self {
        println!("  time  server   served  retried  failed  refused  server load  circuit");
        let start = Instant::now();
        resilience::registry().on_event(move |event| {
            // The probes between the two show as the server's load.
            if let Event::StateChanged { from, to, cause, .. } = event
                && [*from, *to].contains(&CircuitState::Closed)
            {
                let [from, to, cause] = [from.as_str(), to.as_str(), cause.as_str()].map(words);
                println!("{:5.1}s  -- circuit {from} -> {to} ({cause})", start.elapsed().as_secs_f64());
            }
        });
        Self { policy, circuit, start, counts: [0; 4] }
    }

    pub fn print_second(&mut self, health: Health, requests: u64) {
        let snapshot = resilience::registry().snapshot();
        let (Some(policy), Some(circuit)) = (snapshot.policy(self.policy), snapshot.circuit(self.circuit)) else {
            return;
        };
        let counts = [policy.succeeded, policy.retries, policy.failed, policy.rejected];
        let [served, retried, failed, refused] = std::array::from_fn(|index| counts[index] - self.counts[index]);
        self.counts = counts;
        println!(
            "{:5.1}s  {:7} {served:7} {retried:8} {failed:7} {refused:8} {requests:8} req  {}",
            self.start.elapsed().as_secs_f64(),
            format!("{health:?}").to_lowercase(),
            words(circuit.state.as_str()),
        );
    }
}

fn words(name: &str) -> String {
    name.replace("half_", "half-").replace('_', " ")
}
