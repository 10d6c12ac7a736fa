use resilience::resilient;

struct ApiError;

#[resilient(circuit)]
async fn fetch() -> Result<u32, ApiError> {
    Err(ApiError)
}

fn main() {
    let _call = fetch();
}
