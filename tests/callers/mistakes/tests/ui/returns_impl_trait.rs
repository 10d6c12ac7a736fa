use resilience::resilient;

#[resilient(retry)]
async fn fetch() -> impl Sized {
    1
}

fn main() {
    let _call = fetch();
}
