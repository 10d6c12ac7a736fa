use backon::{ExponentialBuilder, Retryable};

use crate::contender::Contender;
use crate::dependency::{Unavailable, serve};
use crate::work::RETRIES;

pub fn retry() -> Contender {
    // With a seed, it does not draw one for each call.
    let backoff = ExponentialBuilder::new().with_max_times(RETRIES as usize).with_jitter().with_jitter_seed(1);
    Contender::new("backon", move |request| (move || serve::<Unavailable>(request)).retry(backoff))
}
