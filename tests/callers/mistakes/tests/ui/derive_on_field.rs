use resilience::Classify;

#[derive(Classify)]
struct Error(#[classify(permanent)] u32);

fn main() {}
