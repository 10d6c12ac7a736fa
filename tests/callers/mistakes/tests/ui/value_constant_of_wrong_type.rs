use resilience::resilient;

const MAX: usize = 3;

#[resilient(retry(max = MAX))]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {}
