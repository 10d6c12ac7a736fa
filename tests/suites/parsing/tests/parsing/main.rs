//! Seeded random input for everything that reads text from outside. `PARSING_ROUNDS=100` runs that many times as much.

mod document;
mod files;
mod headers;

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// Checks an input for each seed, on paused time. `check` says whether the input was taken: some must be, and some not,
/// or the inputs miss most of the code.
fn for_inputs<T: Debug>(count: u64, make: impl Fn(&mut Rng) -> T, check: impl AsyncFn(&T) -> bool) {
    let count = count * std::env::var("PARSING_ROUNDS").map_or(1, |rounds| rounds.parse().expect("it is a number"));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let is_taken = |seed: &u64| {
        let input = make(&mut Rng::with_seed(*seed));
        catch_unwind(AssertUnwindSafe(|| runtime.block_on(check(&input))))
            .unwrap_or_else(|_| panic!("seed {seed} failed on {input:?}"))
    };
    let taken = (0..count).filter(is_taken).count() as u64;
    assert!(taken.min(count - taken) >= count / 20, "{taken} of {count} inputs were taken");
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    rng.choice(choices).unwrap().clone()
}

/// What parsers tend to trip over, between spaces.
const SPLINTERS: &str = "\0 \t \n \r\n \u{feff} \u{85} é 注 🦀 İ \" ' \"\"\" \\ \\u{ \\ud800 [ ] [[ { } : , . = # // /* - + _ __ \
    &a *a <<: !!binary | > ? --- ~ null true nan .nan inf -.inf 0 -0 0x 1e999 1e-999 0.0000000001 65536 4294967296 \
    9223372036854775808 18446744073709551615 99999999999999999999999999999999999999999 ns ms y EiB 1979-05-27T07:32:00Z";

/// The text after a few random edits, which may leave it invalid as UTF-8.
fn garble(rng: &mut Rng, text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..pick(rng, &[1, 1, 1, 2, 5]) {
        let mut span = |longest: usize| {
            let start = rng.usize(..=bytes.len());
            start..bytes.len().min(start + rng.usize(..=longest))
        };
        let (target, source) = (span(3), span(40));
        let (target, replacement) = match rng.u8(..8) {
            0 => (source, Vec::new()),
            1 => (target.start..bytes.len(), Vec::new()),
            2 => (target, bytes[source].repeat(pick(rng, &[1, 2, 70]))),
            3 => (target, vec![rng.u8(..)]),
            4 => {
                let digit = bytes[target.start..].iter().position(u8::is_ascii_digit).map(|at| target.start + at);
                (digit.map_or(target, |at| at..at + 1), vec![rng.u8(b'0'..=b'9'); pick(rng, &[1, 1, 8, 19])])
            }
            _ => (target, pick(rng, &Vec::from_iter(SPLINTERS.split(' '))).into()),
        };
        bytes.splice(target, replacement);
    }
    bytes
}

fn garble_text(rng: &mut Rng, text: &str) -> String {
    String::from_utf8_lossy(&garble(rng, text)).into_owned()
}
