//! Whether defining policies costs time in proportion to their number.

use resilience::{Circuit, Config, Policy, Registry, Retry};
use rustix::time::{ClockId, clock_gettime};

pub const NAME: &str = "reload";

const COUNTS: [usize; 2] = [1_000, 10_000];
const ROUNDS: usize = 7;

pub fn report() {
    println!("\nMedian ms of CPU time to define policies, over {ROUNDS} rounds. Applying includes parsing.\n");
    println!("| Work | How | 1,000 | 10,000 | ratio |\n|---|---|--:|--:|--:|");
    for (circuits, shared) in [("a circuit each", false), ("one circuit", true)] {
        let circuit = |index: usize| format!("c{}", if shared { 0 } else { index });
        row(&format!("apply, {circuits}"), |count| {
            let options = |index| format!("retry.max = 2\ncircuit = {{ name = {:?}, probes = 2 }}", circuit(index));
            let toml: String = (0..count).map(|index| format!("[policies.p{index}]\n{}\n", options(index))).collect();
            cpu_millis(|registry| registry.apply(Config::from_toml(&toml).expect("a good file")).expect("no conflict"))
        });
        row(&format!("build one by one, {circuits}"), |count| {
            cpu_millis(|registry| {
                for index in 0..count {
                    let builder = Policy::builder(format!("p{index}")).retry(Retry::new().max(2));
                    builder.circuit(Circuit::named(&circuit(index)).probes(2)).build_in(registry).expect("no conflict");
                }
            })
        });
    }
}

fn row(how: &str, measure: impl Fn(usize) -> f64) {
    let [few, many] = COUNTS.map(|count| {
        let mut millis = [count; ROUNDS].map(&measure);
        millis.sort_by(f64::total_cmp);
        millis[ROUNDS / 2]
    });
    println!("| {NAME} | {how} | {few:.1} | {many:.1} | **{:.1}** |", many / few);
}

fn cpu_millis(define: impl FnOnce(&Registry)) -> f64 {
    let now = || {
        let time = clock_gettime(ClockId::ThreadCPUTime);
        time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
    };
    let (registry, start) = (Registry::new(), now());
    define(&registry);
    now() - start
}
