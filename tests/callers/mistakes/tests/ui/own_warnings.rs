use resilience::resilient;

#[resilient(circuit)]
pub async fn once(unused: String, mut unchanged: u32, #[allow(unused_variables)] allowed: String) -> std::io::Result<u32> {
    let local = 1;
    Ok(unchanged)
}

#[resilient(retry)]
pub async fn retried(unused: String, mut unchanged: u32, #[expect(unused_variables)] expected: String) -> std::io::Result<u32> {
    return Ok(unchanged);
    Ok(0)
}

#[resilient(hedge(after = "1s"))]
pub async fn hedged(unused: String, mut unchanged: u32) -> std::io::Result<u32> {
    Ok(unchanged)
}

#[deny(dead_code)]
#[resilient(retry)]
async fn never_called() -> std::io::Result<()> {
    Ok(())
}

fn main() {}
