use resilience::resilient;

#[resilient(retry, timeout = "1s")]
fn quote() -> std::io::Result<u32> {
    Ok(1)
}

#[resilient(hedge(after = "1s"))]
fn price() -> std::io::Result<u32> {
    Ok(1)
}

fn main() {
    let _results = (quote(), price());
}
