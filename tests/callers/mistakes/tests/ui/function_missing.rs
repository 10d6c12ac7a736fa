use resilience::resilient;

struct Client;

#[resilient(retry)]
impl Client {}

fn main() {}
