//! Whether what is done for a whole registry costs time in proportion to its policies.

use std::future::ready;
use std::hint::black_box;
use std::io;

use resilience::telemetry::prometheus;
use resilience::{Bulkhead, Circuit, Config, Policy, Registry, Retry};
use rustix::time::{ClockId, clock_gettime};

use crate::timing::lower_quartile;

pub const NAME: &str = "size";

const COUNTS: [usize; 2] = [1_000, 10_000];
const ROUNDS: usize = 7;

pub fn report() {
    println!(
        "\nLower quartile of ms of CPU time by the number of policies, over {ROUNDS} rounds. Applying includes parsing.\n"
    );
    println!("| Work | 1,000 | 10,000 | ratio |\n|---|--:|--:|--:|");
    for (circuits, shared) in [("a circuit each", false), ("one circuit", true)] {
        row(&format!("apply, {circuits}"), |count| {
            let (registry, toml) = (Registry::new(), file(count, shared));
            cpu_millis(|| registry.apply(Config::from_toml(&toml).expect("a good file")).expect("no conflict"))
        });
        row(&format!("build one by one, {circuits}"), |count| {
            let registry = Registry::new();
            cpu_millis(|| build(&registry, count, shared))
        });
    }
    row("reload, one value changed", |count| {
        let (registry, toml) = (Registry::new(), file(count, false));
        let apply = |toml: &str| registry.apply(Config::from_toml(toml).expect("a good file")).expect("no conflict");
        apply(&toml);
        let changed = toml.replacen("retry.max = 2", "retry.max = 3", 1);
        cpu_millis(|| apply(&changed))
    });
    row("snapshot", |count| reading(count, |registry| drop(black_box(registry.snapshot()))));
    row("Prometheus scrape", |count| reading(count, |registry| drop(black_box(prometheus::scrape(registry)))));
    row("snapshot of one policy with that many keys", |count| {
        let registry = Registry::new();
        let policy = Policy::builder("keyed")
            .circuit("keyed")
            .bulkhead(Bulkhead::new())
            .build_in(&registry)
            .expect("a valid policy");
        (0..count).for_each(|key| drop(policy.run_once(ready(io::Result::Ok(()))).key(key.to_string())));
        cpu_millis(|| drop(black_box(registry.snapshot())))
    });
}

fn circuit(index: usize, shared: bool) -> String {
    format!("c{}", if shared { 0 } else { index })
}

fn file(count: usize, shared: bool) -> String {
    let options = |index| format!("retry.max = 2\ncircuit = {{ name = {:?}, probes = 2 }}", circuit(index, shared));
    (0..count).map(|index| format!("[policies.p{index}]\n{}\n", options(index))).collect()
}

fn build(registry: &Registry, count: usize, shared: bool) {
    for index in 0..count {
        let builder = Policy::builder(format!("p{index}")).retry(Retry::new().max(2));
        builder.circuit(Circuit::named(&circuit(index, shared)).probes(2)).build_in(registry).expect("no conflict");
    }
}

fn reading(count: usize, read: fn(&Registry)) -> f64 {
    let registry = Registry::new();
    build(&registry, count, false);
    cpu_millis(|| read(&registry))
}

fn row(work: &str, measure: impl Fn(usize) -> f64) {
    let [few, many] = COUNTS.map(|count| lower_quartile([count; ROUNDS].map(&measure).into()));
    println!("| {work} | {few:.2} | {many:.2} | **{:.1}** |", many / few);
}

fn cpu_millis(work: impl FnOnce()) -> f64 {
    let now = || {
        let time = clock_gettime(ClockId::ThreadCPUTime);
        time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
    };
    let start = now();
    work();
    now() - start
}
