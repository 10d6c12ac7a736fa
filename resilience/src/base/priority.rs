//! Which calls go first when there is not room for all.

/// A call's place in the queues for slots and tokens, and among a circuit's patient waiters.
///
/// A higher call goes before every lower one that is waiting. If the queue is full, the lowest and newest waiter is refused
/// to make room for it. Nothing is reserved, so `Low` may use all of an idle limit, and nothing that runs is cut short.
///
/// ```
/// use resilience::{Priority, resilient};
///
/// #[resilient(bulkhead(concurrency = 20), priority = if is_paying { Priority::High } else { Priority::Low })]
/// async fn search(is_paying: bool, text: &str) -> std::io::Result<usize> {
///     Ok(text.len())
/// }
/// # #[tokio::main] async fn main() { assert_eq!(search(true, "lamp").await.unwrap(), 4); }
/// ```
///
/// A call that sets none has that of the call around it, through [`spawn`](crate::spawn) and
/// [`spawn_blocking`](crate::spawn_blocking) too, or else `Normal`. The axum layer, the reqwest middleware and the gRPC
/// channel read it as a request extension.
///
/// # Where there is no queue
///
/// It has no effect on a bulkhead with `queue = 0`, or on a rate limit without a `max_wait`, unless calls have `patience`.
///
/// # Starvation
///
/// Lower calls wait for as long as higher ones fill the limit, up to their `max_wait` and `patience`. A patient waiter is
/// never refused to make room, and stands behind the impatient calls of its own priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// The first to be refused, such as a prefetch or a batch job.
    Low,
    /// The default.
    #[default]
    Normal,
    /// The last to be refused. While an adaptive bulkhead shortens its queue, these calls still have all of `queue`.
    High,
}

impl Priority {
    pub(crate) const ALL: [Self; 3] = [Self::Low, Self::Normal, Self::High];

    /// The priority as metrics spell it, such as `high`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Low => "low",
            Self::Normal => "normal",
            Self::High => "high",
        }
    }
}
