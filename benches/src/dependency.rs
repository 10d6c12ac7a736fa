//! The body that every contender protects.

use std::future::poll_fn;
use std::task::Poll;

#[derive(Clone, Copy)]
pub struct Request {
    pub id: u32,
    pub reply: Reply,
}

/// How the dependency answers a request.
#[derive(Clone, Copy)]
pub enum Reply {
    /// With its id, at once.
    Ready,
    /// With its id, after waking itself and returning `Pending` once, so that timers are really armed.
    Pending,
    Failure,
    Never,
}

#[derive(Clone, Copy, Debug)]
pub struct Unavailable;

pub fn serve<E: From<Unavailable>>(mut request: Request) -> impl Future<Output = Result<u32, E>> + Send {
    poll_fn(move |context| match request.reply {
        Reply::Ready => Poll::Ready(Ok(request.id)),
        Reply::Pending => {
            request.reply = Reply::Ready;
            context.waker().wake_by_ref();
            Poll::Pending
        }
        Reply::Failure => Poll::Ready(Err(Unavailable.into())),
        Reply::Never => Poll::Pending,
    })
}

/// For blocking code, which has no way to be pending.
pub fn serve_at_once<E: From<Unavailable>>(request: Request) -> Result<u32, E> {
    if matches!(request.reply, Reply::Failure) { Err(Unavailable.into()) } else { Ok(request.id) }
}
