use resilience::resilient;

#[resilient(retry)]
async fn fetch(ids: &mut [u32]) -> std::io::Result<&mut u32> {
    Ok(&mut ids[0])
}

fn main() {}
