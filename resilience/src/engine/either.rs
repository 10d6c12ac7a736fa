//! Lets one driver take a full call or a light one.

use std::task::{Context, Poll};

use super::call::Call;
use super::keeper::Keeper;
use super::light::LightCall;
use super::on_retry::{OnRetry, Reporter};
use super::settle::{Ended, Outcome};
use crate::base::classify::Verdict;
use crate::base::rejection::{Rejection, RejectionKind};
use crate::runtime::clock::Time;

/// Each method is the call's own of that name.
pub trait EitherCall {
    fn is_hedged(&self) -> bool;

    fn full(&mut self) -> &mut Call;

    fn poll_attempt<T>(
        &mut self,
        cx: &mut Context<'_>,
        sleep_until: impl FnMut(Time, &mut Context<'_>) -> Poll<()>,
        body: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, RejectionKind>>;

    fn settle<T, E, H: OnRetry<E>>(
        &mut self,
        outcome: Outcome<T, E>,
        classify: impl FnOnce(&Result<T, E>) -> Verdict,
        reject: impl FnOnce(Rejection) -> E,
        keeper: &mut impl Keeper<T, E>,
        reporter: Reporter<'_, E, H>,
    ) -> Option<Ended<T, E>>;
}

macro_rules! either_call {
    ($call:ty, $full:expr) => {
        impl EitherCall for $call {
            #[inline(always)]
            fn is_hedged(&self) -> bool {
                self.plan().hedge.is_some()
            }

            #[inline(always)]
            fn full(&mut self) -> &mut Call {
                $full(self)
            }

            #[inline(always)]
            fn poll_attempt<T>(
                &mut self,
                cx: &mut Context<'_>,
                sleep_until: impl FnMut(Time, &mut Context<'_>) -> Poll<()>,
                body: impl FnOnce(&mut Context<'_>) -> Poll<T>,
            ) -> Poll<Result<T, RejectionKind>> {
                self.poll_attempt(cx, sleep_until, body)
            }

            #[inline(always)]
            fn settle<T, E, H: OnRetry<E>>(
                &mut self,
                outcome: Outcome<T, E>,
                classify: impl FnOnce(&Result<T, E>) -> Verdict,
                reject: impl FnOnce(Rejection) -> E,
                keeper: &mut impl Keeper<T, E>,
                reporter: Reporter<'_, E, H>,
            ) -> Option<Ended<T, E>> {
                self.settle(outcome, classify, reject, keeper, reporter)
            }
        }
    };
}

either_call!(Call, std::convert::identity);
either_call!(LightCall, LightCall::full);
