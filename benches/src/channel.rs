//! A gRPC channel that answers in memory, with one message and then the trailers.

use std::convert::Infallible;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use tonic::Status;
use tonic::body::Body;
use tower::{Service, ServiceExt};

use crate::contender::{Caller, Contender};
use crate::dependency::{Request, Unavailable, serve};

const EMPTY_MESSAGE: Bytes = Bytes::from_static(&[0; 5]);

type Call = http::Request<Body>;
type Frames = StreamBody<stream::Iter<std::array::IntoIter<Result<Frame<Bytes>, Infallible>, 2>>>;

pub fn unprotected() -> Contender {
    with("no policy", InMemory)
}

pub fn with<S, B>(name: &'static str, channel: S) -> Contender
where
    S: Service<Call, Response = Response<B>> + Clone + Send + Sync + 'static,
    B: http_body::Body + Unpin,
{
    Contender::new(name, Client(channel))
}

#[derive(Clone)]
struct Client<S>(S);

impl<S, B> Caller for Client<S>
where
    S: Service<Call, Response = Response<B>> + Clone + Send + Sync + 'static,
    B: http_body::Body + Unpin,
{
    type Error = Unavailable;

    async fn call(&mut self, request: Request) -> Result<u32, Unavailable> {
        let mut call = Call::new(Body::new(Full::new(EMPTY_MESSAGE)));
        call.headers_mut().insert(http::header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        call.extensions_mut().insert(request);
        let channel = self.0.ready().await.map_err(|_| Unavailable)?;
        let mut body = channel.call(call).await.map_err(|_| Unavailable)?.into_body();
        while let Some(frame) = body.frame().await {
            frame.map_err(|_| Unavailable)?;
        }
        Ok(request.id)
    }
}

#[derive(Clone)]
pub struct InMemory;

impl Service<Call> for InMemory {
    type Response = Response<Frames>;
    type Error = Status;
    type Future = futures_util::future::BoxFuture<'static, Result<Self::Response, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut call: Call) -> Self::Future {
        Box::pin(async move {
            while call.body_mut().frame().await.transpose()?.is_some() {}
            let request = *call.extensions().get::<Request>().expect("each call brings its request");
            serve::<Unavailable>(request).await.map_err(|_| Status::unavailable(""))?;
            let ok = HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), HeaderValue::from_static("0"))]);
            Ok(Response::new(StreamBody::new(stream::iter([Frame::data(EMPTY_MESSAGE), Frame::trailers(ok)].map(Ok)))))
        })
    }
}
