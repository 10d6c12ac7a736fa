use resilience::resilient;

#[resilient(circuit, key = id)]
async fn fetch(id: u32) -> std::io::Result<u32> {
    Ok(id)
}

fn main() {}
