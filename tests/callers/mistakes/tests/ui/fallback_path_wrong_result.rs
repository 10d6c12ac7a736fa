use resilience::resilient;

async fn cached(_: std::io::Error) -> std::io::Result<String> {
    Ok(String::new())
}

#[resilient(circuit, fallback = cached)]
async fn fetch() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {}
