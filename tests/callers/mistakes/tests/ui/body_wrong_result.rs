use resilience::resilient;

#[resilient(retry, circuit)]
async fn fetch() -> std::io::Result<u32> {
    if std::env::args().count() > 1 {
        return 3;
    }
    Ok(1)
}

fn main() {}
