use resilience::resilient;

#[resilient(retry, timeout = "1s")]
fn quote() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _result = quote();
}
