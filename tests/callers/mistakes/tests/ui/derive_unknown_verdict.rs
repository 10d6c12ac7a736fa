use resilience::Classify;

#[derive(Classify)]
enum Error {
    #[classify(retryable)]
    Busy,
}

fn main() {
    let _verdict = Error::Busy.classify();
}
