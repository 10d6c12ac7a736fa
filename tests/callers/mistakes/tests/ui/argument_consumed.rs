use resilience::resilient;

struct Upload(u32);

impl Upload {
    fn send(self) -> u32 {
        self.0
    }
}

#[resilient(retry)]
async fn fetch(upload: Upload) -> std::io::Result<u32> {
    Ok(upload.send())
}

fn main() {}
