use resilience::resilient;

#[resilient(hedge(after = "1s"))]
async fn fetch(total: &mut u32) -> std::io::Result<u32> {
    Ok(*total)
}

fn main() {}
