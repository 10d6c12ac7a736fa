use resilience::resilient;

#[resilient(retry, circuit)]
async fn fetch() -> std::io::Result<u32> {
    let count: u32 = "three";
    Ok(count)
}

fn main() {}
