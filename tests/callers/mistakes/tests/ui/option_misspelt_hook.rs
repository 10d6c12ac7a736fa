use resilience::resilient;

#[resilient(retry, on_rety = |_, _| ())]
async fn fetch() -> std::io::Result<()> {
    Ok(())
}

fn main() {}
