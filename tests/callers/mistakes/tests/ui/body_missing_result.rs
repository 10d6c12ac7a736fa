use resilience::resilient;

#[resilient(retry, circuit)]
async fn fetch() -> std::io::Result<u32> {
    println!("sent");
}

fn main() {}
