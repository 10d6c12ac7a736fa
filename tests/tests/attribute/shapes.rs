//! Every shape of function, under each of the attribute's expansions.

/// Not `Clone`.
struct Unique(u32);

macro_rules! assemble {
    ([$($option:meta),*] fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block) => {
        #[resilient($($option),*)]
        async fn $name($($argument: $type),*) -> $output $body
    };
}

/// Shapes that any policy can protect. They are also functions written by `macro_rules!`.
macro_rules! shareable_shapes {
    ($($options:tt)*) => {
        use std::cell::Cell;
        use std::fmt::{Debug, Display};
        use std::io::ErrorKind::NotFound;
        use std::rc::Rc;
        use std::sync::Arc;

        use resilience::resilient;
        use tests::{Fault, record_logs};

        use super::Unique;
        use crate::spawned;

        /// Succeeds only on the attempt that should be the last.
        async fn work() -> Result<(), Fault> {
            tokio::task::yield_now().await;
            if resilience::attempt() == Some(ATTEMPTS) { Ok(()) } else { Err(tests::TRANSIENT) }
        }

        #[derive(Clone)]
        struct Account(u32);

        #[tokio::test(start_paused = true)]
        async fn borrowed_owned_and_mut_arguments_are_as_the_caller_passed_them() {
            #[resilient($($options)*)]
            async fn join(borrowed: &str, owned: String, mut grown: Vec<u8>, mut rest: &[u8]) -> Result<String, Fault> {
                grown.push(rest[0]);
                rest = &rest[1..];
                let text = owned + borrowed;
                work().await?;
                Ok(format!("{text} {grown:?} {rest:?}"))
            }
            assert_eq!(spawned(join("b", "a".into(), vec![1], &[2, 3])).await.unwrap(), "ab [1, 2] [3]");
        }

        #[tokio::test(start_paused = true)]
        async fn arguments_may_be_patterns() {
            struct Point { x: u32, y: u32 }
            #[resilient($($options)*)]
            async fn sum(
                (a, mut text): (u32, String),
                Point { x, y: b }: Point,
                Account(c): Account,
                &d: &u32,
                (e, _): &(u32, u32),
                [f, ..]: [u32; 2],
                _: Unique,
            ) -> Result<(u32, String), Fault> {
                text.push('!');
                work().await?;
                Ok((a + x + b + c + d + e + f, text))
            }
            let call = sum((1, "a".into()), Point { x: 2, y: 4 }, Account(8), &16, &(32, 0), [64, 0], Unique(0));
            assert_eq!(spawned(call).await, Ok((127, "a!".into())));
        }

        #[tokio::test(start_paused = true)]
        async fn arguments_may_have_any_name() {
            #[resilient($($options)*)]
            async fn sum(call: u32, __call: u32, __outcome: u32, __spare0: u32, r#type: u32, __path: u32, #[cfg(any())] gone: Gone) -> Result<u32, Fault> {
                work().await?;
                Ok(call + __call + __outcome + __spare0 + r#type + __path)
            }
            assert_eq!(spawned(sum(1, 2, 4, 8, 16, 32)).await, Ok(63));
        }

        #[tokio::test(start_paused = true)]
        async fn an_argument_may_be_named_only_by_a_format_string() {
            #[resilient($($options)*)]
            async fn pad(text: String, width: usize) -> Result<String, Fault> {
                work().await?;
                Ok(format!("{text:>width$}"))
            }
            assert_eq!(spawned(pad("a".into(), 3)).await.unwrap(), "  a");
        }

        #[tokio::test(start_paused = true)]
        async fn methods_may_take_self_by_reference_by_value_or_in_an_arc() {
            struct Unique(u32);
            impl Unique {
                #[resilient($($options)*)]
                async fn by_reference(&self) -> Result<&u32, Fault> {
                    work().await?;
                    Ok(&self.0)
                }

                #[resilient($($options)*)]
                async fn by_value(self) -> Result<Self, Fault> {
                    work().await?;
                    Ok(Self(self.0 + 1))
                }

                #[resilient($($options)*)]
                async fn in_arc(self: Arc<Self>) -> Result<u32, Fault> {
                    work().await?;
                    Ok(self.0)
                }
            }
            assert_eq!(spawned(async { Unique(1).by_reference().await.copied() }).await, Ok(1));
            assert_eq!(spawned(Unique(1).by_value()).await.unwrap().0, 2);
            assert_eq!(spawned(Arc::new(Unique(3)).in_arc()).await, Ok(3));
        }

        #[tokio::test(start_paused = true)]
        async fn trait_impls_and_default_methods_are_protected() {
            trait Store {
                fn get(&self, id: u32) -> impl Future<Output = Result<u32, Fault>> + Send;

                #[resilient($($options)*)]
                async fn describe(&self, label: String) -> Result<String, Fault> {
                    work().await?;
                    Ok(label + "!")
                }
            }
            impl Store for Account {
                #[resilient($($options)*)]
                async fn get(&self, id: u32) -> Result<u32, Fault> {
                    work().await?;
                    Ok(self.0 + id)
                }
            }
            assert_eq!(spawned(Account(1).get(2)).await, Ok(3));
            assert_eq!(spawned(Account(1).describe("a".into())).await.unwrap(), "a!");
        }

        #[tokio::test(start_paused = true)]
        async fn async_trait_methods_are_protected() {
            #[async_trait::async_trait]
            trait Store: Sync {
                async fn get(&self, text: String, suffix: &str, pair: (u32, u32), unused: u8) -> Result<String, Fault>;

                #[tracing::instrument(skip_all)]
                #[resilient($($options)*)]
                async fn describe(&self, label: String) -> Result<String, Fault> {
                    work().await?;
                    Ok(label + "!")
                }
            }
            #[async_trait::async_trait]
            impl Store for Account {
                #[resilient($($options)*)]
                #[tracing::instrument(skip_all)]
                async fn get(&self, mut text: String, suffix: &str, (a, b): (u32, u32), _: u8) -> Result<String, Fault> {
                    text.push_str(suffix);
                    work().await?;
                    Ok(format!("{text}{}", self.0 + a + b))
                }
            }
            let store: &'static dyn Store = &Account(1);
            assert_eq!(spawned(store.get("a".into(), "b", (2, 4), 0)).await.unwrap(), "ab7");
            assert_eq!(spawned(store.describe("a".into())).await.unwrap(), "a!");
        }

        #[tokio::test(start_paused = true)]
        async fn generics_const_generics_and_impl_trait_work() {
            #[resilient($($options)*)]
            async fn render<T, const N: usize>(items: [T; N], prefix: impl Into<String> + Clone) -> Result<impl Display, Fault>
            where
                T: Debug + Clone,
            {
                let prefix = prefix.into();
                work().await?;
                Ok(format!("{prefix}{N}{items:?}"))
            }
            assert_eq!(spawned(render([1, 2], "n")).await.unwrap().to_string(), "n2[1, 2]");
        }

        #[tokio::test(start_paused = true)]
        async fn a_borrow_of_an_argument_may_be_returned() {
            #[resilient($($options)*)]
            async fn first_word<'a>(text: &'a str, separator: &str) -> Result<&'a str, Fault> {
                work().await?;
                Ok(text.split(separator).next().unwrap_or(text))
            }
            assert_eq!(spawned(first_word("a b", " ")).await, Ok("a"));
        }

        #[tokio::test(start_paused = true)]
        async fn results_coerce_to_trait_objects_and_leave_by_return_or_question_mark() {
            type Boxed<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
            #[resilient($($options)*)]
            async fn parse(text: &str) -> Boxed<Box<dyn Display + Send>> {
                work().await?;
                match text {
                    "" => return Ok(Box::new("empty")),
                    "?" => return Err(Box::new(std::io::Error::from(NotFound))),
                    _ => {}
                }
                Ok(Box::new(text.parse::<u8>()?))
            }
            assert_eq!(spawned(parse("")).await.unwrap().to_string(), "empty");
            assert_eq!(spawned(parse("7")).await.unwrap().to_string(), "7");
            assert_eq!(spawned(parse("?")).await.err().unwrap().downcast_ref().map(std::io::Error::kind), Some(NotFound));
        }

        #[tokio::test(start_paused = true)]
        async fn a_result_that_is_not_send_leaves_the_future_send() {
            #[resilient($($options)*)]
            async fn shared() -> Result<Rc<u32>, Box<dyn std::error::Error>> {
                work().await?;
                Ok(Rc::new(1))
            }
            assert_eq!(spawned(async { *shared().await.unwrap() }).await, 1);
        }

        #[tokio::test(start_paused = true)]
        async fn a_body_that_is_not_send_runs_on_a_local_set() {
            #[resilient($($options)*)]
            async fn count(runs: Rc<Cell<u32>>) -> Result<u32, Fault> {
                runs.set(runs.get() + 1);
                work().await?;
                Ok(runs.get())
            }
            let local = tokio::task::LocalSet::new();
            assert_eq!(local.run_until(local.spawn_local(count(Rc::default()))).await.unwrap(), Ok(ATTEMPTS));
        }

        #[tokio::test(start_paused = true)]
        async fn a_macro_may_put_a_function_together_from_fragments() {
            assemble!([$($options)*] fn join(text: String, suffix: &str) -> Result<String, Fault> {
                let joined = text + suffix;
                work().await.map(|()| joined)
            });
            assert_eq!(spawned(join("a".into(), "b")).await.unwrap(), "ab");
        }

        #[tokio::test(start_paused = true)]
        async fn a_function_may_recurse_through_box_pin() {
            #[resilient($($options)*)]
            async fn factorial(n: u32) -> Result<u32, Fault> {
                work().await?;
                Ok(if n == 0 { 1 } else { n * Box::pin(factorial(n - 1)).await? })
            }
            assert_eq!(spawned(factorial(4)).await, Ok(24));
        }

        #[tokio::test(start_paused = true)]
        async fn instrument_above_or_below_gives_one_span_around_all_attempts() {
            #[tracing::instrument(ret)]
            #[resilient($($options)*)]
            async fn above(name: String) -> Result<String, Fault> {
                tracing::info!("attempt");
                work().await.map(|()| name)
            }
            #[resilient($($options)*)]
            #[tracing::instrument(ret)]
            async fn below(name: String) -> Result<String, Fault> {
                tracing::info!("attempt");
                work().await.map(|()| name)
            }
            let (lines, _guard) = record_logs(tracing::Level::INFO);
            assert_eq!(spawned(above("a".into())).await.unwrap(), "a");
            assert_eq!(spawned(below("a".into())).await.unwrap(), "a");
            let lines = lines.take();
            for span in [r#"above{name="a"}"#, r#"below{name="a"}"#] {
                let count = |end: &str| lines.iter().filter(|line| line.contains(span) && line.trim_end().ends_with(end)).count();
                assert_eq!((count(": attempt"), count(r#"return=Ok("a")"#)), (ATTEMPTS as usize, 1), "{lines:?}");
            }
        }
    };
}

/// Shapes that need the attempts to take turns.
macro_rules! exclusive_shapes {
    ($($options:tt)*) => {
        #[tokio::test(start_paused = true)]
        async fn changes_through_mut_references_persist_and_need_no_sync() {
            struct Counter(Cell<u32>);
            impl Counter {
                #[resilient($($options)*)]
                async fn bump(&mut self, total: &mut u32, read: &mut Cell<u32>, text: &mut (dyn std::fmt::Write + Send)) -> Result<(), Fault> {
                    self.0.set(self.0.get() + read.get());
                    *total += 1;
                    text.write_char('x').unwrap();
                    work().await
                }
            }
            let seen = spawned(async {
                let (mut counter, mut total, mut text) = (Counter(Cell::new(0)), 0, String::new());
                counter.bump(&mut total, &mut Cell::new(1), &mut text).await.unwrap();
                [counter.0.get(), total, text.len() as u32]
            });
            assert_eq!(seen.await, [ATTEMPTS; 3]);
        }

        #[tokio::test(start_paused = true)]
        async fn an_owned_self_may_be_changed_and_consumed() {
            #[derive(Clone)]
            struct Account(u32);
            impl Account {
                #[resilient($($options)*)]
                async fn deposit(mut self) -> Result<Self, Fault> {
                    self.0 += 1;
                    let changed = self;
                    work().await.map(|()| changed)
                }

                #[resilient($($options)*)]
                async fn hand_on(self: Arc<Self>) -> Result<Arc<Self>, Fault> {
                    let moved = self;
                    work().await.map(|()| moved)
                }
            }
            assert_eq!(spawned(Account(1).deposit()).await.unwrap().0, 2);
            assert_eq!(Arc::strong_count(&spawned(Arc::new(Account(1)).hand_on()).await.unwrap()), 1);
        }

        #[tokio::test(start_paused = true)]
        async fn an_owned_argument_that_is_only_borrowed_need_not_be_clone() {
            #[resilient($($options)*)]
            async fn read(unique: Unique, make: impl Fn() -> u32, boxed: Box<dyn Display + Send + Sync>) -> Result<String, Fault> {
                work().await?;
                Ok(format!("{}{}{boxed}", unique.0, make()))
            }
            assert_eq!(spawned(read(Unique(1), || 2, Box::new(3))).await.unwrap(), "123");
        }

        #[tokio::test(start_paused = true)]
        async fn an_async_trait_method_may_take_mut_self() {
            #[async_trait::async_trait]
            trait Bump {
                async fn bump(&mut self, total: &mut u32) -> Result<(), Fault>;
            }
            #[async_trait::async_trait]
            impl Bump for Unique {
                #[resilient($($options)*, key = self.0.to_string())]
                async fn bump(&mut self, total: &mut u32) -> Result<(), Fault> {
                    self.0 += 1;
                    *total += 1;
                    work().await
                }
            }
            let (mut unique, mut total) = (Unique(0), 0);
            unique.bump(&mut total).await.unwrap();
            assert_eq!([unique.0, total], [ATTEMPTS; 2]);
        }
    };
}

mod once {
    const ATTEMPTS: u32 = 1;
    shareable_shapes!(circuit, bulkhead, timeout = "1m");
    exclusive_shapes!(circuit, bulkhead, timeout = "1m");

    #[tokio::test(start_paused = true)]
    async fn a_function_that_runs_once_takes_any_argument() {
        #[resilient(circuit)]
        async fn take(
            slot: &mut u32,
            mut items: impl Iterator<Item = Unique>,
            cell: Cell<u32>,
        ) -> Result<&mut u32, Fault> {
            work().await?;
            *slot = items.next().unwrap().0 + cell.get();
            Ok(slot)
        }
        let call = async { take(&mut 0, [Unique(1)].into_iter(), Cell::new(2)).await.copied() };
        assert_eq!(spawned(call).await, Ok(3));
    }
}

mod retried {
    const ATTEMPTS: u32 = 3;
    shareable_shapes!(retry, bulkhead, timeout = "1m");
    exclusive_shapes!(retry, bulkhead, timeout = "1m");
}

mod hedged {
    const ATTEMPTS: u32 = 3;
    shareable_shapes!(hedge(after = "10ms", max = 2), bulkhead);
}
