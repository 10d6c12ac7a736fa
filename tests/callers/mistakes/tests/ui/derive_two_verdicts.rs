use resilience::Classify;

#[derive(Classify)]
#[classify(permanent, fatal)]
struct Error;

fn main() {}
