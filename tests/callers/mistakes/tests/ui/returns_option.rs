use resilience::resilient;

#[resilient(retry, circuit)]
async fn fetch() -> Option<u32> {
    Some(1)
}

fn main() {
    let _call = fetch();
}
