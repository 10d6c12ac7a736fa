use std::num::NonZero;

use governor::{Quota, RateLimiter};

use crate::contender::{Contender, leak};
use crate::dependency::{Unavailable, serve};
use crate::work::RATE;

pub fn rate_limit() -> Contender {
    let limiter = leak(RateLimiter::direct(Quota::per_second(NonZero::new(RATE).expect("a rate above 0"))));
    Contender::new("governor", move |request| async move {
        limiter.check().map_err(|_| Unavailable)?;
        serve::<Unavailable>(request).await
    })
}
