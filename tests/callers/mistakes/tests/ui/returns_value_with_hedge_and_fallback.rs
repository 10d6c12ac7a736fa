use resilience::resilient;

#[resilient(hedge(after = "1s"), fallback = |_| async { Ok(0) })]
async fn fetch() -> u32 {
    1
}

fn main() {
    let _call = fetch();
}
