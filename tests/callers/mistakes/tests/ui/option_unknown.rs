use resilience::resilient;

#[resilient(hedge(after = "1s", colour = 1))]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _call = fetch();
}
