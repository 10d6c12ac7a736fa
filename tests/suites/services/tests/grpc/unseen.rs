//! Calls that the server never saw, and those that it may have.

use std::io;

use futures_util::future::join_all;
use resilience::{Classify, Verdict};
use services_tests::{guarded, retrying};
use tests::{Recorder, ms};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::Code;
use tonic::transport::{Channel, Server};

use crate::{Port, Protect, hello, reply, streaming, unary};

/// What a server does with a request that it has read to its end.
#[derive(Clone, Copy, Debug)]
enum Step {
    /// A graceful GOAWAY that leaves the request out.
    GoAway,
    /// One that takes the request in, and then a closed connection.
    GoAwayAndDie,
    Reset(u32),
    NotFound,
}

const REFUSE: Step = Step::Reset(7);

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// A server that speaks HTTP/2 by hand. It takes the steps in turn and then repeats the last, and records each body.
fn scripted(steps: &'static [Step]) -> (Channel, Recorder<Vec<u8>>) {
    let (port, bodies) = (Port::new(), Recorder::default());
    let (channel, listener, log) = (port.endpoint().connect_lazy(), port.listen(), bodies.clone());
    tokio::spawn(async move {
        let mut steps = steps.iter().chain(steps.last().into_iter().cycle()).copied();
        while let Ok((socket, _)) = listener.accept().await {
            let _closed = converse(socket, &mut steps, &log).await;
        }
    });
    (channel, bodies)
}

async fn converse(mut socket: TcpStream, steps: impl Iterator<Item = Step>, log: &Recorder<Vec<u8>>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.read_exact(&mut [0; 24]).await?;
    // SETTINGS and WINDOW_UPDATE, with room for any request.
    socket.write_all(&[frame(4, 0, 0, &[0, 4, 64, 0, 0, 0]), frame(8, 0, 0, &[64, 0, 0, 0])].concat()).await?;
    for step in steps {
        let (stream, body) = read_request(&mut socket).await?;
        log.push(body);
        let go_away = |last: u32| frame(7, 0, 0, &[last.to_be_bytes(), [0; 4]].concat());
        let answer = match step {
            Step::GoAway => go_away(0),
            Step::GoAwayAndDie => go_away(stream),
            Step::Reset(reason) => frame(3, 0, stream, &reason.to_be_bytes()),
            Step::NotFound => frame(1, 5, stream, b"\x88\x00\x0bgrpc-status\x015"),
        };
        socket.write_all(&answer).await?;
        if let Step::GoAway | Step::GoAwayAndDie = step {
            socket.shutdown().await?;
            return socket.read_to_end(&mut Vec::new()).await.map(drop);
        }
    }
    Ok(())
}

async fn read_request(socket: &mut TcpStream) -> io::Result<(u32, Vec<u8>)> {
    let mut body = Vec::new();
    loop {
        let (length_and_kind, flags) = (socket.read_u32().await?, socket.read_u8().await?);
        let (stream, mut payload) = (socket.read_u32().await?, vec![0; length_and_kind as usize >> 8]);
        socket.read_exact(&mut payload).await?;
        if length_and_kind as u8 == 0 {
            body.extend(payload);
            if flags & 1 == 1 {
                return Ok((stream, body));
            }
        }
    }
}

/// On one thread, since a server that closes between two of the client's writes breaks the connection before its last
/// GOAWAY is read. Nobody can then tell which calls ran.
#[tokio::test]
async fn max_connection_age_costs_no_call_and_runs_none_twice() {
    const CALLS: usize = 2_000;
    for subject in [guarded(|policy| policy), retrying()] {
        let port = Port::new();
        let channel = subject.protect(port.endpoint().connect_lazy());
        let received = port.serve_on(Server::builder().max_connection_age(ms(10)), || async {
            tokio::time::sleep(ms(1)).await;
            reply("done")
        });
        let caller = async |first| {
            for id in (first..CALLS).step_by(20) {
                unary(channel.clone(), format!("{id:06}")).await.unwrap();
            }
        };
        join_all((0..20).map(caller)).await;
        let mut ran = Vec::from_iter(received.take().into_iter().flat_map(|request| request.messages));
        ran.sort();
        assert!(ran.into_iter().eq((0..CALLS).map(|id| format!("{id:06}"))));
        assert_eq!(subject.window().1, 0);
    }
}

#[tokio::test]
async fn a_call_that_is_turned_back_is_sent_again_whole_without_a_retry() {
    let large = "x".repeat(1 << 20);
    for steps in [&[Step::GoAway, Step::GoAway, Step::NotFound][..], &[REFUSE, Step::NotFound]] {
        for messages in [&[large.as_str()][..], &["a", "b", "c"]] {
            let (subject, (channel, bodies)) = (guarded(|policy| policy), scripted(steps));
            assert_eq!(streaming(subject.protect(channel), messages).await.unwrap_err().code(), Code::NotFound);
            let framed = |text: &&str| [&[0], &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat();
            assert!(bodies.take() == vec![Vec::from_iter(messages.iter().flat_map(framed)); steps.len()]);
            assert_eq!((subject.counts().retries, subject.window()), (0, (1, 0)));
        }
    }
}

#[tokio::test]
async fn a_server_that_turns_back_every_call_is_retried_within_bounds_and_not_counted() {
    for (steps, sends) in [(&[Step::GoAway], 5), (&[REFUSE], 2)] {
        let (subject, (channel, bodies)) = (retrying(), scripted(steps));
        unary(subject.protect(channel), hello()).await.unwrap_err();
        assert_eq!((subject.counts().attempts, subject.window()), (4, (0, 0)));
        assert!((4..=4 * sends).contains(&bodies.take().len()));
    }
}

#[tokio::test]
async fn a_call_that_the_server_may_have_taken_is_not_sent_again() {
    // The resets are NO_ERROR and INTERNAL_ERROR.
    for steps in [&[Step::GoAwayAndDie], &[Step::Reset(0)], &[Step::Reset(2)]] {
        let (subject, (channel, bodies)) = (retrying(), scripted(steps));
        unary(subject.protect(channel), hello()).await.unwrap_err();
        assert_eq!((bodies.take().len(), subject.window()), (1, (1, 1)), "{steps:?}");
    }
}

#[tokio::test]
async fn a_stream_that_has_outgrown_the_limit_is_left_to_the_call_around_it() {
    let (inner, outer, (channel, bodies)) = (retrying(), retrying(), scripted(&[Step::GoAway, Step::NotFound]));
    let long = ["x".repeat(100_000), "y".repeat(100_000)];
    let messages = [long[0].as_str(), &long[1]];
    let status = outer.policy().run(|| streaming(inner.protect(channel.clone()), &messages)).await.unwrap_err();
    assert_eq!((status.code(), inner.counts().retries, outer.counts().retries), (Code::NotFound, 0, 1));
    assert_eq!(Vec::from_iter(bodies.take().iter().map(Vec::len)), [200_010; 2]);
}

#[tokio::test]
async fn without_the_layer_a_call_that_is_turned_back_is_a_conflict() {
    for steps in [&[Step::GoAway], &[REFUSE]] {
        assert_eq!(unary(scripted(steps).0, hello()).await.unwrap_err().classify(), Verdict::conflict());
    }
}

#[tokio::test]
async fn a_proxy_that_closes_every_connection_at_once_opens_the_circuit() {
    let port = Port::new();
    let (channel, listener) = (port.endpoint().connect_lazy(), port.listen());
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let (layered, bare) = (guarded(|policy| policy), guarded(|policy| policy));
    for _ in 0..100 {
        unary(layered.protect(channel.clone()), hello()).await.unwrap_err();
        bare.policy().run_once(unary(channel.clone(), hello())).await.unwrap_err();
    }
    assert!(layered.counts().rejected > 0 && bare.counts().rejected > 0, "{:?}", (layered.window(), bare.window()));
}
