//! Everything that calls `resilience`: each work through the attribute and through the builder.

use resilience::grpc::ChannelLayer;
use resilience::reqwest::PolicyMiddleware;
use resilience::tower::PolicyLayer;
use resilience::{
    Bulkhead, Circuit, Classify, Policy, PolicyBuilder, RateLimit, Rejection, Replicas, Retry, resilient,
};
use tower::{Layer, service_fn};

use crate::contender::{Caller, Contender, leak};
use crate::dependency::{Request, Unavailable, serve, serve_at_once};
use crate::peers::tower::PerThread;
use crate::work::{CONCURRENCY, DEADLINE, LOW_RATE, OPEN_FOR, RATE, RETRIES, TIMEOUT};
use crate::{channel, client, server};

#[derive(Clone, Copy, Debug, thiserror::Error, Classify)]
enum Error {
    #[error("the dependency is unavailable")]
    #[classify(transient)]
    Unavailable,
    #[error("the call was rejected")]
    #[classify(permanent)]
    Rejected,
}

impl From<Unavailable> for Error {
    fn from(_: Unavailable) -> Self {
        Self::Unavailable
    }
}

impl From<Rejection> for Error {
    fn from(_: Rejection) -> Self {
        Self::Rejected
    }
}

pub fn standard() -> Vec<Contender> {
    both(standard_call, standard_policy("standard"))
}

pub fn full() -> Vec<Contender> {
    #[resilient(
        retry(max = RETRIES),
        circuit,
        bulkhead(concurrency = CONCURRENCY),
        timeout = TIMEOUT,
        deadline = DEADLINE
    )]
    async fn call(request: Request) -> Result<u32, Error> {
        serve(request).await
    }
    both(call, standard_policy("full").timeout(TIMEOUT).deadline(DEADLINE))
}

pub fn closed_circuit() -> Vec<Contender> {
    #[resilient(circuit)]
    async fn call(request: Request) -> Result<u32, Error> {
        serve(request).await
    }
    both(call, Policy::builder("closed_circuit").circuit(Circuit::new()))
}

pub fn open_circuit() -> Vec<Contender> {
    #[resilient(circuit(open_for = OPEN_FOR))]
    async fn call(request: Request) -> Result<u32, Error> {
        serve(request).await
    }
    let policy = Policy::builder("open_circuit").circuit(Circuit::new().open_for(OPEN_FOR));
    both(call, policy).into_iter().map(Contender::tripped).collect()
}

pub fn retry() -> Vec<Contender> {
    #[resilient(retry(max = RETRIES))]
    async fn call(request: Request) -> Result<u32, Error> {
        serve(request).await
    }
    both(call, Policy::builder("retry").retry(Retry::new().max(RETRIES)))
}

pub fn inline_retry() -> Vec<Contender> {
    vec![Contender::new("inline", |request| Retry::new().max(RETRIES).run(move || serve::<Unavailable>(request)))]
}

pub fn blocking() -> Vec<Contender> {
    #[resilient(retry(max = RETRIES), circuit, bulkhead(concurrency = CONCURRENCY))]
    fn call(request: Request) -> Result<u32, Error> {
        serve_at_once(request)
    }
    let policy = build(standard_policy("blocking"));
    [
        Contender::new("attribute", |request| async move { call(request) }),
        Contender::new(
            "builder",
            move |request| async move { policy.blocking(|| serve_at_once::<Error>(request)).call() },
        ),
    ]
    .into_iter()
    .map(Contender::blocking)
    .collect()
}

pub fn async_twins() -> Vec<Contender> {
    vec![
        Contender::new("async attribute", standard_call),
        through_builder("async builder", standard_policy("async_twin")),
    ]
}

pub fn bulkhead() -> Vec<Contender> {
    #[resilient(bulkhead(concurrency = CONCURRENCY))]
    async fn call(request: Request) -> Result<u32, Error> {
        serve(request).await
    }
    both(call, Policy::builder("bulkhead").bulkhead(Bulkhead::new().concurrency(CONCURRENCY)))
}

pub fn timeout() -> Vec<Contender> {
    #[resilient(timeout = TIMEOUT)]
    async fn call(request: Request) -> Result<u32, Error> {
        serve(request).await
    }
    both(call, Policy::builder("timeout").timeout(TIMEOUT))
}

pub fn rate_limit() -> Vec<Contender> {
    #[resilient(rate_limit(rate = RATE))]
    async fn call(request: Request) -> Result<u32, Error> {
        serve(request).await
    }
    both(call, Policy::builder("rate_limit").rate_limit(RateLimit::new().rate(RATE)))
}

pub fn low_rate_limit() -> Vec<Contender> {
    #[resilient(rate_limit(rate = LOW_RATE, burst = RATE))]
    async fn call(request: Request) -> Result<u32, Error> {
        serve(request).await
    }
    both(call, Policy::builder("low_rate_limit").rate_limit(RateLimit::new().rate(LOW_RATE).burst(RATE)))
}

pub fn keyed_attribute() -> Vec<Contender> {
    #[resilient(retry(max = RETRIES), circuit, bulkhead(concurrency = CONCURRENCY), key = tenant)]
    async fn call(tenant: &str, request: Request) -> Result<u32, Error> {
        serve(request).await
    }
    over_known_keys(call)
}

pub fn keyed_builder() -> Vec<Contender> {
    let policy = build(standard_policy("keyed"));
    over_known_keys(move |tenant, request| policy.run(move || serve::<Error>(request)).key(tenant))
}

pub fn unkeyed_attribute() -> Vec<Contender> {
    vec![Contender::new("no key", standard_call)]
}

pub fn unkeyed_builder() -> Vec<Contender> {
    vec![through_builder("no key", standard_policy("unkeyed"))]
}

pub fn replicas() -> Vec<Contender> {
    #[resilient(retry(max = RETRIES), circuit, bulkhead(concurrency = CONCURRENCY))]
    async fn call(hosts: &Replicas<u32>, request: Request) -> Result<u32, Error> {
        std::hint::black_box(*hosts.pick()?);
        serve(request).await
    }
    let among = |name, count| {
        let hosts = leak(Replicas::new(name, (0..count).map(|id: u32| (id.to_string(), id))));
        Contender::new(name, move |request| call(hosts, request))
    };
    vec![among("3 replicas", 3), among("1,000 replicas", 1_000)]
}

pub fn no_pick() -> Vec<Contender> {
    vec![Contender::new("no pick", standard_call)]
}

pub fn tower_standard() -> Vec<Contender> {
    through_layer(standard_policy("tower_standard"))
}

pub fn tower_full() -> Vec<Contender> {
    through_layer(standard_policy("tower_full").timeout(TIMEOUT).deadline(DEADLINE))
}

pub fn tower_circuit() -> Vec<Contender> {
    through_layer(Policy::builder("tower_circuit").circuit(Circuit::new()))
}

/// The peer only retries, so the standard stack does more than it is compared with.
pub fn reqwest() -> Vec<Contender> {
    let retry = Policy::builder("reqwest_retry").retry(Retry::new().max(RETRIES));
    let with = |name, policy| client::with(name, PolicyMiddleware::new(build(policy).clone()));
    vec![with("middleware", retry), with("middleware, standard stack", standard_policy("reqwest_standard"))]
}

pub fn axum() -> Vec<Contender> {
    use resilience::axum::PolicyLayer;
    let policy = build(standard_policy("axum"));
    vec![
        server::with("layer, standard stack", |router| router.layer(PolicyLayer::new(policy.clone()))),
        server::with("layer, by route", |router| {
            router.layer(PolicyLayer::by_route().service("orders", policy.clone()))
        }),
    ]
}

pub fn grpc() -> Vec<Contender> {
    let with = |name, policy| channel::with(name, ChannelLayer::new(build(policy).clone()).layer(channel::InMemory));
    vec![
        with("layer, standard stack", standard_policy("grpc_standard")),
        with("layer, full", standard_policy("grpc_full").timeout(TIMEOUT).deadline(DEADLINE)),
    ]
}

/// A circuit that no other contender has used.
pub fn lone_circuit() -> Contender {
    through_builder("lone circuit", Policy::builder("lone_circuit").circuit(Circuit::new()))
}

/// The standard stack, with a key for each request id.
pub fn new_key_each_call() -> Contender {
    let policy = build(standard_policy("new_keys"));
    Contender::new("new keys", move |request: Request| async move {
        let tenant = tenant_name(request.id);
        policy.run(|| serve::<Error>(request)).key(tenant.as_str()).await
    })
}

#[resilient(retry(max = RETRIES), circuit, bulkhead(concurrency = CONCURRENCY))]
async fn standard_call(request: Request) -> Result<u32, Error> {
    serve(request).await
}

fn standard_policy(name: &'static str) -> PolicyBuilder {
    Policy::builder(name)
        .retry(Retry::new().max(RETRIES))
        .circuit(Circuit::new())
        .bulkhead(Bulkhead::new().concurrency(CONCURRENCY))
}

fn both(annotated: impl Caller, policy: PolicyBuilder) -> Vec<Contender> {
    vec![Contender::new("attribute", annotated), through_builder("builder", policy)]
}

fn through_builder(name: &'static str, policy: PolicyBuilder) -> Contender {
    let policy = build(policy);
    Contender::new(name, move |request: Request| policy.run(move || serve::<Error>(request)))
}

fn through_layer(policy: PolicyBuilder) -> Vec<Contender> {
    let service = PolicyLayer::idempotent(build(policy).clone()).layer(service_fn(serve::<Error>));
    vec![Contender::new("layer", PerThread(service))]
}

fn build(policy: PolicyBuilder) -> &'static Policy {
    leak(policy.build().expect("a valid policy"))
}

fn over_known_keys<F>(call: impl Fn(&'static str, Request) -> F + Copy + Send + Sync + 'static) -> Vec<Contender>
where
    F: Future<Output = Result<u32, Error>>,
{
    let tenants: &[String; 1_000] = leak(std::array::from_fn(|id| tenant_name(id as u32)));
    vec![
        Contender::new("1 key", move |request: Request| call(&tenants[0], request)),
        Contender::new("1,000 keys", move |request: Request| {
            call(&tenants[request.id as usize % tenants.len()], request)
        }),
    ]
}

fn tenant_name(id: u32) -> String {
    format!("tenant-{id}")
}
