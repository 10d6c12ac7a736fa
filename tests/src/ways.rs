//! One case, run once for each way into the engine.
//!
//! A way in is a test in [`both!`](crate::both) that makes a [`Subject`](crate::Subject) of the case's options.

use std::time::Duration;

use resilience::{Backoff, Counts, Mode};

/// Makes the tests `attribute` and `builder` of each function.
///
/// `#[policy(..)]` takes the attribute's options, as literals. A case whose calls have a key or a cost says so with
/// `#[takes(key, cost)]`, since an annotated function has them on all its calls or on none.
#[macro_export]
macro_rules! both {
    ($(
        #[policy($($word:ident $(($($option:ident = $value:tt),*))? $(= $direct:tt)?),*)]
        $(#[takes($($term:ident),*)])?
        async fn $test:ident($subject:ident: $type:ty $(,)?) $body:block
    )*) => {$(
        async fn $test($subject: $type) $body

        mod $test {
            use $crate::Subject;
            use $crate::subject::{Body, Erased, Terms};

            const NAME: &str = concat!(module_path!(), "::protected");

            #[resilience::resilient(
                $($word $(($($option = $value),*))? $(= $direct)?),* $($(, $term = _terms.$term())*)?
            )]
            async fn protected(body: Body, _terms: Terms) -> Erased {
                body().await
            }

            fn options() -> resilience::PolicyBuilder {
                let builder = resilience::Policy::builder(NAME);
                $(let builder = $crate::option!(builder, $word $(($($option = $value),*))? $(= $direct)?);)*
                builder
            }

            #[tokio::test(start_paused = true)]
            async fn attribute() {
                let isolation = resilience::testing::isolate();
                let subject = Subject::new(isolation.registry(), NAME, |body, terms| {
                    terms.assert_among(&[$($(stringify!($term)),*)?]);
                    Box::pin(protected(body, terms))
                });
                super::$test(subject).await;
            }

            #[tokio::test(start_paused = true)]
            async fn builder() {
                super::$test(Subject::built(options(), &resilience::Registry::seeded(0))).await;
            }
        }
    )*};
}

#[doc(hidden)]
#[macro_export]
macro_rules! option {
    ($builder:ident, $word:ident = $value:tt) => {
        $builder.$word($crate::typed!($word, $value))
    };
    ($builder:ident, $group:ident $(($($option:ident = $value:tt),*))?) => {
        $builder.$group($crate::group!($group) $($(.$option($crate::typed!($option, $value)))*)?)
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! group {
    (circuit) => {
        resilience::Circuit::new()
    };
    (retry) => {
        resilience::Retry::new()
    };
    (hedge) => {
        resilience::Hedge::new()
    };
    (rate_limit) => {
        resilience::RateLimit::new()
    };
    (bulkhead) => {
        resilience::Bulkhead::new()
    };
    (chaos) => {
        resilience::Chaos::new()
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! typed {
    (name, $name:tt) => {
        $name
    };
    (max, "forever") => {
        u32::MAX
    };
    (backoff, $word:tt) => {
        $crate::ways::backoff($word)
    };
    (counts, $word:tt) => {
        $crate::ways::counts($word)
    };
    (mode, $word:tt) => {
        $crate::ways::mode($word)
    };
    ($option:ident, $literal:tt) => {
        $crate::ways::Literal::typed($literal)
    };
}

pub fn mode(word: &str) -> Mode {
    match word {
        "auto" => Mode::Auto,
        "observe" => Mode::Observe,
        "open" => Mode::Open,
        _ => Mode::Closed,
    }
}

pub fn backoff(word: &str) -> Backoff {
    match word {
        "exp" => Backoff::Exp,
        "linear" => Backoff::Linear,
        "constant" => Backoff::Constant,
        _ => Backoff::Decorrelated,
    }
}

pub fn counts(word: &str) -> Counts {
    if word == "calls" { Counts::Calls } else { Counts::Attempts }
}

/// A literal of the attribute, as the builder takes it.
pub trait Literal<T> {
    fn typed(self) -> T;
}

impl Literal<Duration> for &str {
    fn typed(self) -> Duration {
        if self == "forever" { Duration::MAX } else { humantime::parse_duration(self).unwrap() }
    }
}

macro_rules! as_written {
    ($($type:ty),*) => {$(
        impl Literal<$type> for $type {
            fn typed(self) -> Self {
                self
            }
        }
    )*};
}

as_written!(u32, f64, bool);
