use resilience::resilient;

#[resilient(retry)]
fn fetch() -> impl Future<Output = std::io::Result<u32>> {
    async { Ok(1) }
}

fn main() {
    let _result = fetch();
}
