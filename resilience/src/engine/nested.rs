//! What the calls nested in an attempt tell it: that they have taken a step which must not be repeated, or have used up
//! their retries.

use std::sync::atomic::Ordering;

use super::attempt::Attempt;
use super::call::Call;
use super::context::{self, Notes};
use super::decide::Repeat;
use super::thread::before_unsafe_step;
use crate::base::classify::Verdict;
use crate::mechanism::counters::StopReason;

/// Stands for every policy, once more have used up their retries than there is room for.
const EVERY_POLICY: u16 = 0x7fff;
/// Marks a policy that used them up in an earlier attempt.
const EARLIER: u16 = 0x8000;

/// It is copied at each poll, so it is one word.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(align(8))]
pub(super) struct Nested {
    /// Those that may have been sent. Once it is full it stays so.
    unsafe_steps: u8,
    /// Steps that no call can vouch for. [`stop_retries`] fills it, and once it is full it stays so.
    stops: u8,
    /// Tags of the policies that have used up their retries, or 0.
    spent: [u16; 3],
}

impl Nested {
    pub const NONE: Self = Self { unsafe_steps: 0, stops: 0, spent: [0; 3] };

    pub fn has_unsafe_step(self) -> bool {
        self.unsafe_steps > 0 || self.stops > 0
    }

    /// Nobody can take this back.
    pub fn stop(&mut self) {
        self.stops = u8::MAX;
    }

    /// Whether no other attempt may follow the one that has these notes.
    #[inline]
    pub fn forbids_repeat(self, vouches: bool) -> bool {
        self.stops > 0 || (self.unsafe_steps > 0 && !vouches)
    }

    /// Whether that is for want of anyone to vouch.
    pub fn wants_vouching(self, vouches: bool) -> bool {
        self.forbids_repeat(vouches) && self.stops == 0
    }

    fn count_step(&mut self, change: i8) {
        if self.unsafe_steps < u8::MAX {
            self.unsafe_steps = self.unsafe_steps.saturating_add_signed(change);
        }
    }

    fn count_stop(&mut self, change: i8) {
        if self.stops < u8::MAX {
            self.stops = self.stops.saturating_add_signed(change);
        }
    }

    fn mark_spent(&mut self, policy: u16) {
        if self.spent.iter().any(|tag| tag & !EARLIER == policy) {
            return;
        }
        match self.spent.iter_mut().find(|tag| **tag == 0) {
            Some(tag) => *tag = policy,
            None => self.spent[2] = EVERY_POLICY | (self.spent[2] & EARLIER),
        }
    }

    fn denies_retries_to(self, policy: u16) -> bool {
        self.spent.iter().any(|tag| *tag == policy | EARLIER || *tag == EVERY_POLICY | EARLIER)
    }

    fn forgive(&mut self, policy: u16) {
        self.spent =
            self.spent.map(|tag| if [policy | EARLIER, EVERY_POLICY | EARLIER].contains(&tag) { 0 } else { tag });
    }

    /// What the call's next attempt starts with.
    pub fn for_next_attempt(self) -> Self {
        Self { spent: self.spent.map(|tag| if tag == 0 { 0 } else { tag | EARLIER }), ..Self::default() }
    }

    /// What a task starts with that the running code spawns.
    pub fn for_task() -> Self {
        let mut inherited = Self { unsafe_steps: has_unsafe_step().into(), ..Self::default() };
        context::search(|_, notes| {
            notes.nested.spent.into_iter().filter(|tag| tag & EARLIER != 0).for_each(|tag| {
                inherited.mark_spent(tag & !EARLIER);
                inherited.spent = inherited.for_next_attempt().spent;
            });
            None::<()>
        });
        inherited
    }

    /// Tells the attempts from the one that `is_parent` outwards how a task ended that began as `start`, and takes back
    /// the stop that stood in for it. Returns whether they are there to be told.
    pub fn report_task(self, start: Self, has_stop: bool, mut is_parent: impl FnMut(&Notes) -> bool) -> bool {
        let (mut is_around_task, mut counts_step) = (false, self.unsafe_steps != start.unsafe_steps);
        context::search(|frame, notes| {
            is_around_task |= is_parent(notes);
            if is_around_task {
                notes.nested.count_stop(-i8::from(has_stop));
                notes.nested.stops = notes.nested.stops.saturating_add(self.stops);
                notes.nested.count_step(counts_step.into());
                counts_step &= !frame.vouches;
                self.spent
                    .into_iter()
                    .filter(|tag| (1..EARLIER).contains(tag))
                    .for_each(|tag| notes.nested.mark_spent(tag));
            }
            None::<()>
        });
        is_around_task
    }
}

/// Counts an unsafe step, or takes one back, in the enclosing attempts as far as one that vouches for its body.
pub(crate) fn count_step(change: i8) {
    if change > 0 {
        before_unsafe_step();
    }
    context::search(|frame, notes| {
        notes.nested.count_step(change);
        frame.vouches.then_some(())
    });
}

/// As [`count_step`], in every enclosing attempt and whether or not it vouches.
pub(crate) fn count_stop(change: i8) {
    if change > 0 {
        before_unsafe_step();
    }
    context::search(|_, notes| {
        notes.nested.count_stop(change);
        None::<()>
    });
}

/// Whether any enclosing attempt has taken an unsafe step.
#[inline]
pub(super) fn has_unsafe_step() -> bool {
    context::is_in_use()
        && context::search(|frame, notes| frame.attempt.filter(|_| notes.nested.has_unsafe_step())).is_some()
}

/// From here on, the call that this code runs in is not retried or hedged, and neither is any call around it. Of hedged
/// attempts that are running, only this one goes on. Outside a protected body it does nothing.
///
/// ```
/// # use resilience::resilient;
/// # async fn reserve() -> std::io::Result<()> { Ok(()) }
/// # async fn send_email() -> std::io::Result<()> { Ok(()) }
/// #[resilient(retry)]
/// async fn confirm() -> std::io::Result<()> {
///     reserve().await?; // A failure here is retried.
///     resilience::stop_retries();
///     send_email().await // A failure here is not.
/// }
/// ```
pub fn stop_retries() {
    before_unsafe_step();
    context::search(|_, notes| {
        notes.nested.stop();
        None::<()>
    });
}

/// Stands for a policy, or for the place of an inline retry. Two that have the same share their retries within a call.
#[derive(Clone, Copy)]
pub(super) struct Tag(u16);

impl Tag {
    pub fn new(id: u64) -> Self {
        Self(1 + (id % u64::from(EVERY_POLICY - 1)) as u16)
    }

    /// Whether a call with this tag has used up its retries in an earlier attempt of an enclosing call.
    pub fn is_denied_retries(self) -> bool {
        context::search(|_, notes| notes.nested.denies_retries_to(self.0).then_some(())).is_some()
    }

    pub fn mark_spent(self) {
        context::search(|_, notes| {
            notes.nested.mark_spent(self.0);
            None::<()>
        });
    }

    /// Tells the enclosing attempts how one that was nested in them went.
    pub fn report(self, verdict: Verdict, was_unsafe: bool) {
        if verdict.not_sent && was_unsafe {
            count_step(-1);
        }
        if verdict.is_success() {
            context::search(|_, notes| {
                notes.nested.forgive(self.0);
                None::<()>
            });
        }
    }
}

pub(super) const HOW_TO_VOUCH: &str = "a call is not repeated, since its body may have sent something that is not safe to \
    send twice; if it is safe, write `idempotent = true` in this policy's code, or mark that request `Idempotent`";

impl Call {
    /// The body of an attempt that is inside others is about to run for the first time.
    #[cold]
    pub(super) fn begin_nested(&mut self) {
        self.attempt.is_nested = true;
        if self.params.is_unsafe() {
            count_step(1);
        }
        if self.is_denied_retries() {
            // Its success has to be told.
            self.leave_fast_path();
        }
    }

    /// Tells the enclosing attempts how this one went.
    pub(super) fn end_nested(&mut self, verdict: Verdict) {
        if std::mem::take(&mut self.attempt.is_nested) {
            self.tag().report(verdict, self.params.is_unsafe());
        }
    }

    /// The call ends on a failure that could have been retried.
    pub(super) fn note_stop(&self, reason: StopReason) {
        let (policy, nested) = (&self.plan().policy_state, self.attempt.permits.notes.nested);
        if reason == StopReason::NotRepeatable {
            if nested.wants_vouching(self.plan().vouches)
                && !policy.has_warned_of_unsafe_step.swap(true, Ordering::Relaxed)
            {
                tracing::warn!(policy = ?policy.name, "{HOW_TO_VOUCH}");
            }
        } else if self.history.extra_attempts > 0 {
            self.tag().mark_spent();
        }
    }

    /// Whether the attempt's body has done something that no other attempt may do again.
    #[inline]
    pub(super) fn body_forbids_repeat(&self) -> bool {
        self.is_forbidden_by(&self.attempt)
    }

    #[inline]
    pub(super) fn is_forbidden_by(&self, attempt: &Attempt) -> bool {
        attempt.permits.notes.nested.forbids_repeat(self.plan().vouches)
    }

    /// The strictest of the caller's word, the policy's and the body's.
    pub(super) fn repeat(&self) -> Repeat {
        if self.body_forbids_repeat() { Repeat::Never } else { self.params.repeat() }
    }

    pub(super) fn is_denied_retries(&self) -> bool {
        self.tag().is_denied_retries()
    }

    fn tag(&self) -> Tag {
        Tag::new(self.plan().policy_state.counters.id())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vouching_would_help_only_where_there_are_steps_and_no_stops() {
        let wants =
            |unsafe_steps, stops, vouches| Nested { unsafe_steps, stops, ..Nested::NONE }.wants_vouching(vouches);
        assert_eq!(
            [wants(1, 0, false), wants(1, 0, true), wants(1, 1, false), wants(0, 0, false)],
            [true, false, false, false]
        );
    }

    #[test]
    fn a_count_that_is_full_cannot_be_taken_back() {
        let mut nested = Nested::NONE;
        for change in [1, -1] {
            (0..300).for_each(|_| nested.count_step(change));
            (0..300).for_each(|_| nested.count_stop(change));
        }
        assert_eq!((nested.unsafe_steps, nested.stops), (u8::MAX, u8::MAX));
    }

    #[test]
    fn a_fourth_spent_policy_stands_for_all_until_one_of_them_succeeds() {
        let mut nested = Nested::NONE;
        (1..=4).for_each(|policy| nested.mark_spent(policy));
        assert!(!nested.denies_retries_to(1));
        nested = nested.for_next_attempt();
        assert!(nested.denies_retries_to(9));
        nested.forgive(1);
        assert_eq!([1, 2, 9].map(|policy| nested.denies_retries_to(policy)), [false, true, false]);
    }

    #[test]
    fn no_tag_is_empty_or_stands_for_every_policy() {
        assert!((0..70_000).all(|id| (1..EVERY_POLICY).contains(&Tag::new(id).0)));
    }
}
