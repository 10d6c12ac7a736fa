//! Who learns of a failed attempt: `on_retry` and the caller, and nobody else.

use std::future::ready;

use resilience::grpc::ChannelLayer;
use resilience::{Classify, Rejection};
use services_tests::{refusing_retries, retrying};
use tests::Recorder;
use tonic::{Code, Status};
use tower::Layer;

use crate::{Answer, Port, Protect, hello, serve, unary};

#[tokio::test]
async fn on_retry_sees_each_failure_to_connect_but_the_last() {
    let (port, seen) = (Port::new(), Recorder::default());
    let log = seen.clone();
    let layer = ChannelLayer::new(retrying().policy().clone())
        .on_retry(move |status, retry| log.push((retry.attempt, status.code())));
    unary(layer.layer(port.endpoint().connect_lazy()), hello()).await.unwrap_err();
    assert_eq!(seen.take(), [1, 2, 3].map(|attempt| (attempt, Code::Unavailable)));
}

#[tokio::test]
async fn a_refused_retry_tells_the_caller_that_nothing_was_sent_and_why() {
    let port = Port::new();
    let status = unary(refusing_retries().protect(port.endpoint().connect_lazy()), hello()).await.unwrap_err();
    let rejection = Rejection::find(&status).unwrap();
    assert_eq!((rejection.attempts(), rejection.may_have_run()), (1, false));
    assert!(status.describe().unwrap().contains("refused"), "{:?}", status.describe());
}

#[tokio::test]
async fn an_earlier_errors_text_stays_in_the_server() {
    let (policy, told) = (refusing_retries().policy().clone(), Recorder::default());
    let handler = told.clone();
    let (channel, _) = serve(move || {
        let (policy, handler) = (policy.clone(), handler.clone());
        async move {
            let answer = policy.run(|| ready(Answer::Err(Status::unavailable("secret")))).await;
            answer.inspect_err(|status| handler.push(status.clone()))
        }
    });
    let received = unary(channel, hello()).await.unwrap_err();
    let returned = told.take().remove(0);
    let rejection = Rejection::find(&returned).unwrap();
    assert_eq!((rejection.attempts(), rejection.may_have_run()), (1, true));
    assert!(returned.describe().unwrap().contains("secret"));

    assert_eq!(received.code(), Code::ResourceExhausted);
    let said = format!("{received:?} {returned} {returned:?}");
    assert!(!said.contains("secret"), "{said}");
}
