use resilience::resilient;

trait Store {
    #[resilient(retry)]
    async fn fetch(&self) -> std::io::Result<u32>;
}

fn main() {}
