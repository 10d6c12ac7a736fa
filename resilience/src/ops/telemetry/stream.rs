//! Events for a reader that takes them at its own pace.
//!
//! A stream has two bounded queues, so that a flood of rejections cannot push out the change of state that explains it.
//! Events are numbered as they arrive, and read in that order.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::SystemTime;

use futures_core::Stream;

use crate::base::event::{Event, Interest, ListenerId};
use crate::registry::Registry;
use crate::runtime::registry_context::RegistryContext;
use crate::runtime::sync::Mutex;

/// An event, with its time.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Record {
    /// What happened.
    pub event: Event,
    /// When.
    pub at: SystemTime,
}

/// The number of old events that a stream has dropped since it last said so, because its reader was slow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lost(pub u64);

impl fmt::Display for Lost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the reader was too slow, and lost {} of the oldest events", self.0)
    }
}

impl std::error::Error for Lost {}

/// A registry's events, oldest first. It never ends, and dropping it stops the recording.
pub struct EventStream {
    inbox: Arc<Mutex<Inbox>>,
    context: Arc<RegistryContext>,
    listener: ListenerId,
}

impl Registry {
    /// Every event from now on. Each retry, rejection and the like then takes the stream's lock, so prefer
    /// [`changes`](Self::changes) for a stream that is always on.
    ///
    /// ```
    /// use resilience::{Event, Policy, Registry};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let registry = Registry::new();
    /// Policy::builder("orders.fetch").circuit("orders").build_in(&registry)?;
    /// let mut events = registry.events();
    /// registry.circuit("orders").unwrap().force_open();
    /// assert!(matches!(events.recv().await?.event, Event::StateChanged { .. }));
    /// # Ok(()) }
    /// ```
    pub fn events(&self) -> EventStream {
        EventStream::new(self.context(), Interest::Everything, |_| true)
    }

    /// As [`events`](Self::events), but only changes of state and reloads. It costs a rejected or retried call nothing.
    pub fn changes(&self) -> EventStream {
        EventStream::new(self.context(), Interest::Changes, |_| true)
    }
}

impl EventStream {
    /// The unread events that a stream keeps of calls, probes and keys, and again of circuits and reloads.
    pub const CAPACITY: usize = 1024;

    pub(crate) fn new(context: &Arc<RegistryContext>, interest: Interest, is_kept: fn(&Event) -> bool) -> Self {
        let inbox = Arc::new(Mutex::new(Inbox::default()));
        let writer = inbox.clone();
        let listener = context.events.listen_to(interest, move |event| {
            if is_kept(event) {
                let record = Record { event: event.clone(), at: SystemTime::now() };
                let reader = writer.lock().push(record);
                reader.into_iter().for_each(Waker::wake);
            }
        });
        Self { inbox, context: context.clone(), listener }
    }

    /// Waits for the next event. It is safe to cancel.
    ///
    /// # Errors
    ///
    /// If events were lost since the last read. The next read goes on with the oldest that was kept.
    pub async fn recv(&mut self) -> Result<Record, Lost> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// As [`recv`](Self::recv), or `None` if that would wait.
    pub fn try_recv(&mut self) -> Option<Result<Record, Lost>> {
        self.inbox.lock().pop()
    }

    fn poll_recv(&mut self, cx: &Context<'_>) -> Poll<Result<Record, Lost>> {
        // Dropping a waker can drop a task, so the old one goes outside the lock.
        let mut waker = Some(cx.waker().clone());
        let mut inbox = self.inbox.lock();
        let next = inbox.pop();
        if next.is_none() {
            std::mem::swap(&mut inbox.reader, &mut waker);
        }
        next.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Stream for EventStream {
    type Item = Result<Record, Lost>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_recv(cx).map(Some)
    }
}

impl Drop for EventStream {
    fn drop(&mut self) {
        self.context.events.forget(self.listener);
    }
}

impl fmt::Debug for EventStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventStream").finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Inbox {
    /// The events of calls, probes and keys, and the rest. Each has its number.
    queues: [VecDeque<(u64, Record)>; 2],
    arrived: u64,
    /// Since the reader was last told.
    lost: u64,
    /// Whether the last read told of a loss. The next gives an event, so that a flood cannot starve the reader.
    just_told: bool,
    reader: Option<Waker>,
}

impl Inbox {
    /// Returns the reader, if it is to be woken.
    fn push(&mut self, record: Record) -> Option<Waker> {
        let frequent = record.event.is_per_call()
            || record.event.is_probing()
            || matches!(record.event, Event::StateChanged { keyed: true, .. });
        let queue = &mut self.queues[usize::from(frequent)];
        if queue.len() == EventStream::CAPACITY {
            queue.pop_front();
            self.lost += 1;
        }
        queue.push_back((self.arrived, record));
        self.arrived += 1;
        self.reader.take()
    }

    fn pop(&mut self) -> Option<Result<Record, Lost>> {
        self.just_told = self.lost > 0 && !self.just_told;
        if self.just_told {
            return Some(Err(Lost(std::mem::take(&mut self.lost))));
        }
        let oldest = self.queues.iter_mut().filter(|queue| !queue.is_empty()).min_by_key(|queue| queue[0].0)?;
        oldest.pop_front().map(|(_, record)| Ok(record))
    }
}
