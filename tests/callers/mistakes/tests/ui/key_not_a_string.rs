use resilience::resilient;

#[resilient(circuit, key = id)]
async fn fetch(id: f64) -> std::io::Result<f64> {
    Ok(id)
}

fn main() {}
