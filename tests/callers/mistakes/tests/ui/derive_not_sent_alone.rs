use resilience::Classify;

#[derive(Classify)]
#[classify(not_sent)]
struct Error;

fn main() {}
