use resilience::resilient;

#[resilient(retry)]
async fn fetch() {
    println!("sent");
}

fn main() {
    let _call = fetch();
}
