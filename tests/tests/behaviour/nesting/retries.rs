//! Nested retries add up, and do not multiply.

use resilience::{Policy, Retry};
use tests::{Subject, TRANSIENT, attempt, both, secs};

use super::{Service, beside, then_fail, through};

fn down(outer: &Subject, name: &str) -> Service {
    Service::new(outer, name, Retry::new(), [(1, Err(TRANSIENT))])
}

both!(
    #[policy(retry(max = 3, budget = false))]
    async fn each_layer_adds_its_retries(subject: Subject) {
        for (between, expected) in [(&[][..], 7), (&[3], 10), (&[1], 8), (&[5, 2], 14), (&[3; 6], 25)] {
            let layer = |(index, max): (usize, &u32)| {
                let policy = Policy::builder(format!("layer {index}")).retry(Retry::new().max(*max).budget(false));
                Subject::built(policy, &subject.registry)
            };
            let layers = Vec::from_iter(between.iter().enumerate().map(layer));
            let requests = down(&subject, "down").requests(&subject, move |s| through(layers.clone(), s)).await;
            assert_eq!(requests, expected, "{between:?}");
        }
    }

    #[policy(retry(budget = false))]
    async fn so_it_is_for_recursion_and_through_a_call_with_no_retry(subject: Subject) {
        let layers = vec![subject.clone(), beside(&subject, |b| b.timeout(secs(60)))];
        assert_eq!(down(&subject, "down").requests(&subject, move |s| through(layers.clone(), s)).await, 10);
    }

    #[policy(hedge(after = "1m", max = 3))]
    async fn and_for_hedges_that_follow_failures(subject: Subject) {
        assert_eq!(down(&subject, "down").requests(&subject, |s| s.call()).await, 7);
    }

    #[policy(retry)]
    async fn siblings_in_the_first_attempt_each_have_their_retries(subject: Subject) {
        let service = down(&subject, "down");
        let in_turn = |s: Service| async move { s.call().await.or(s.call().await) };
        let at_once = |s: Service| async move { tokio::join!(s.call(), s.call()).0 };
        assert_eq!((service.requests(&subject, in_turn).await, service.requests(&subject, at_once).await), (14, 14));
    }

    #[policy(retry)]
    async fn another_policy_keeps_its_retries(subject: Subject) {
        let first = down(&subject, "first");
        let body = move |second: Service| if attempt() == 1 { first.call() } else { second.call() };
        assert_eq!(down(&subject, "second").requests(&subject, body).await, 6);
    }

    #[policy(retry(max = 1))]
    async fn a_success_in_a_later_attempt_gives_them_back(subject: Subject) {
        let steps = [Err(TRANSIENT), Err(TRANSIENT), Ok(()), Err(TRANSIENT)].map(|outcome| (1, outcome));
        let service = Service::new(&subject, "flaky", Retry::new().max(1), steps);
        let twice = |s: Service| async move {
            s.call().await?;
            s.call().await
        };
        assert_eq!(service.requests(&subject, twice).await, 2 + 1 + 2);
    }

    #[policy(retry(max = 1))]
    async fn a_success_in_the_same_attempt_does_not(subject: Subject) {
        let steps =
            [Err(TRANSIENT), Err(TRANSIENT), Err(TRANSIENT), Ok(()), Err(TRANSIENT)].map(|outcome| (1, outcome));
        let service = Service::new(&subject, "flaky", Retry::new().max(1), steps);
        let twice = |s: Service| then_fail(async move { (s.call().await, s.call().await) });
        assert_eq!(service.requests(&subject, twice).await, 2 + 2 + 1 + 1);
    }
);
