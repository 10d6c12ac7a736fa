use resilience::resilient;

#[resilient(hedge(after = "1s"))]
fn price() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _result = price();
}
