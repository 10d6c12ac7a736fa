use resilience::resilient;

struct Upload(String);

impl Upload {
    #[resilient(retry)]
    async fn send(self) -> std::io::Result<String> {
        Ok(self.0)
    }
}

fn main() {}
