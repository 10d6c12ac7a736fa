use resilience::{Verdict, resilient};

fn judge(_: &std::io::Error) -> Verdict {
    Verdict::transient()
}

#[resilient(retry, classify = judge)]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {}
