//! A real tonic server and client on loopback. Messages are plain text, so nothing is generated.

mod channel;
mod deadline;
mod hooks;
mod nesting;
mod reports;
mod status;
mod unseen;

use std::convert::Infallible;
use std::net::SocketAddr;

use bytes::{Buf, BufMut};
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use http::uri::PathAndQuery;
use resilience::grpc::{ChannelLayer, DeadlineLayer, PolicyChannel};
use tests::{Recorder, Subject};
use tokio::net::{TcpListener, TcpSocket};
use tonic::body::Body;
use tonic::client::{Grpc, GrpcService};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{IntoRequest, Request, Response, Status, Streaming};
use tower::{BoxError, Layer, service_fn};

const METHOD: PathAndQuery = PathAndQuery::from_static("/test.Service/Method");

struct Text;

impl Codec for Text {
    type Encode = String;
    type Decode = String;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Text {
    type Item = String;
    type Error = Status;

    fn encode(&mut self, message: String, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(message.as_bytes());
        Ok(())
    }
}

impl Decoder for Text {
    type Item = String;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<String>, Status> {
        Ok(String::from_utf8(buffer.copy_to_bytes(buffer.remaining()).into()).ok())
    }
}

type Messages = BoxStream<'static, Result<String, Status>>;

/// An error in place of the messages is sent in the head, and one among them in the trailers.
type Answer = Result<Messages, Status>;

fn reply(message: impl Into<String>) -> Answer {
    Ok(stream::iter([Ok(message.into())]).boxed())
}

/// A port that is ours, and refuses connections until it is served.
struct Port {
    socket: TcpSocket,
    address: SocketAddr,
}

/// A request as the server received it.
struct Received {
    metadata: MetadataMap,
    messages: Vec<String>,
}

impl Port {
    fn new() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self { address: socket.local_addr().unwrap(), socket }
    }

    fn endpoint(&self) -> Endpoint {
        Endpoint::from_shared(format!("http://{}", self.address)).unwrap()
    }

    fn listen(self) -> TcpListener {
        self.socket.listen(16).unwrap()
    }

    fn serve<F>(self, answer: impl Fn() -> F + Clone + Send + 'static) -> Recorder<Received>
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        self.serve_on(Server::builder(), answer)
    }

    /// Reads each request to its end, records it, and then answers.
    fn serve_on<F>(self, server: Server, answer: impl Fn() -> F + Clone + Send + 'static) -> Recorder<Received>
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let received = Recorder::default();
        let log = received.clone();
        let method = service_fn(move |request: Request<Streaming<String>>| {
            let (answer, log, (metadata, _, messages)) = (answer.clone(), log.clone(), request.into_parts());
            async move {
                let messages = messages.try_collect().await?;
                log.push(Received { metadata, messages });
                answer().await.map(Response::new)
            }
            .boxed()
        });
        let service = service_fn(move |request: http::Request<Body>| {
            let method = method.clone();
            async { Ok::<_, Infallible>(tonic::server::Grpc::new(Text).streaming(method, request).await) }
        });
        let incoming = TcpIncoming::from(self.listen()).with_nodelay(Some(true));
        tokio::spawn(server.layer(DeadlineLayer::new()).serve_with_incoming(service, incoming));
        received
    }
}

/// A server, and a channel to it.
fn serve<F>(answer: impl Fn() -> F + Clone + Send + 'static) -> (Channel, Recorder<Received>)
where
    F: Future<Output = Answer> + Send + 'static,
{
    let port = Port::new();
    (port.endpoint().connect_lazy(), port.serve(answer))
}

trait Protect {
    fn protect<S>(&self, channel: S) -> PolicyChannel<S>;
}

impl Protect for Subject {
    fn protect<S>(&self, channel: S) -> PolicyChannel<S> {
        ChannelLayer::new(self.policy().clone()).layer(channel)
    }
}

/// A unary call, with the bounds and the steps of a generated client.
async fn unary<T>(channel: T, request: impl IntoRequest<String>) -> Result<String, Status>
where
    T: GrpcService<Body>,
    T::ResponseBody: tonic::codegen::Body<Data = bytes::Bytes, Error: Into<BoxError> + Send> + Send + 'static,
{
    let mut client = Grpc::new(channel);
    client.ready().await.map_err(|error| Status::unknown(error.into().to_string()))?;
    client.unary(request.into_request(), METHOD, Text).await.map(Response::into_inner)
}

/// Sends these messages, and returns once the response's head has come.
async fn streaming(channel: PolicyChannel<Channel>, messages: &[&str]) -> Result<Streaming<String>, Status> {
    let messages = stream::iter(Vec::from_iter(messages.iter().map(|message| message.to_string())));
    let mut client = Grpc::new(channel);
    client.ready().await?;
    client.streaming(Request::new(messages), METHOD, Text).await.map(Response::into_inner)
}

fn hello() -> String {
    "hello".into()
}
