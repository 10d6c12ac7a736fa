//! What a call through the channel means for the calls around it.

use std::future::{pending, ready};

use resilience::Hedge;
use resilience::http::Idempotent;
use services_tests::{guarded, retrying};
use tests::ms;
use tonic::{Code, Request, Status};

use crate::{Port, Protect, hello, serve, unary};

#[tokio::test]
async fn a_call_is_repeated_by_its_caller_only_if_it_is_marked() {
    for (is_marked, requests) in [(false, [1, 1]), (true, [4, 4 + 3])] {
        for (inner, requests) in [guarded(|policy| policy), retrying()].into_iter().zip(requests) {
            let (channel, received) = serve(|| ready(Err(Status::unavailable(""))));
            let call = || {
                let mut request = Request::new(hello());
                if is_marked {
                    request.extensions_mut().insert(Idempotent);
                }
                unary(inner.protect(channel.clone()), request)
            };
            assert_eq!(retrying().policy().run(call).await.unwrap_err().code(), Code::Unavailable);
            assert_eq!(received.take().len(), requests);
        }
    }
}

#[tokio::test]
async fn a_slow_call_is_not_hedged_by_its_caller() {
    let outer = guarded(|policy| policy.hedge(Hedge::new().after(ms(1))).timeout(ms(100)));
    let channel = guarded(|policy| policy).protect(serve(pending).0);
    let status = outer.policy().run(|| unary(channel.clone(), hello())).await.unwrap_err();
    assert_eq!((status.code(), outer.counts().attempts), (Code::DeadlineExceeded, 1));
}

#[tokio::test]
async fn a_failure_to_connect_is_retried_by_the_caller_of_a_channel_that_has_no_retries() {
    let (outer, port) = (retrying(), Port::new());
    let channel = guarded(|policy| policy).protect(port.endpoint().connect_lazy());
    let status = outer.policy().run(|| unary(channel.clone(), hello())).await.unwrap_err();
    assert_eq!((status.code(), outer.counts().attempts), (Code::Unavailable, 4));
}
