use resilience::resilient;

#[resilient(retry, circuit)]
async fn fetch() -> std::io::Result<u32> {
    let count = ;
    Ok(count)
}

fn main() {}
