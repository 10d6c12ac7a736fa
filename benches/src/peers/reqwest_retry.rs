use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;

use crate::client;
use crate::contender::Contender;
use crate::work::RETRIES;

pub fn retry() -> Contender {
    let backoff = ExponentialBackoff::builder().build_with_max_retries(RETRIES);
    client::with("reqwest-retry", RetryTransientMiddleware::new_with_policy(backoff))
}
