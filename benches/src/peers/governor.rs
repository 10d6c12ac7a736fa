use std::num::NonZero;

use governor::{Quota, RateLimiter};

use crate::contender::{Contender, leak};
use crate::dependency::{Unavailable, serve};
use crate::work::RATE;

pub fn rate_limit(rate: u32) -> Contender {
    let [rate, burst] = [rate, RATE].map(|tokens| NonZero::new(tokens).expect("a rate above 0"));
    let limiter = leak(RateLimiter::direct(Quota::per_second(rate).allow_burst(burst)));
    Contender::new("governor", move |request| async move {
        limiter.check().map_err(|_| Unavailable)?;
        serve::<Unavailable>(request).await
    })
}
