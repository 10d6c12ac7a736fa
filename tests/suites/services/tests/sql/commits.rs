//! Which transactions are run again, on the server that `.ci/with-postgres` starts.

use std::io;

use resilience::sqlx::{commit, transaction};
use resilience::{Hedge, Rejection, RejectionKind, Retry, resilient};
use services_tests::{guarded, retrying};
use sqlx::{AssertSqlSafe, Error, Executor, PgConnection, PgPool, query_scalar};
use tests::{Subject, attempt, ms, secs};
use tokio::sync::Barrier;

use crate::postgres::{connect, options};
use crate::proxy::{Loss, losing};

/// A table that gains a row for each transaction that commits.
struct Ledger(String);

impl Ledger {
    async fn new() -> Self {
        let mut db = connect().await;
        let name: String = query_scalar("SELECT 'ledger_' || txid_current()").fetch_one(&mut db).await.unwrap();
        let create = format!("CREATE TABLE {name} (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
        db.execute(AssertSqlSafe(create)).await.unwrap();
        Self(name)
    }

    async fn run(&self, db: &mut PgConnection, sql: &str) -> sqlx::Result<()> {
        db.execute(AssertSqlSafe(sql.replace("ledger", &self.0))).await.map(drop)
    }

    async fn pay(&self, pool: &PgPool) -> sqlx::Result<()> {
        transaction(pool, async |db| self.run(db, "INSERT INTO ledger DEFAULT VALUES").await).await
    }

    async fn rows(&self) -> i64 {
        let count = AssertSqlSafe(format!("SELECT count(*) FROM {}", self.0));
        query_scalar(count).fetch_one(&mut connect().await).await.unwrap()
    }
}

fn pool() -> PgPool {
    PgPool::connect_lazy_with(options())
}

fn vouching() -> Subject {
    guarded(|policy| policy.retry(Retry::new().delay(ms(1)).idempotent(true)))
}

fn reset<T>() -> sqlx::Result<T> {
    Err(Error::Io(io::ErrorKind::ConnectionReset.into()))
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_connection_that_breaks_before_the_commit_is_retried_in_a_spawned_task() {
    #[resilient(retry(delay = "1ms"))]
    async fn pay(pool: &PgPool, ledger: &Ledger, note: &str) -> anyhow::Result<u32> {
        transaction(pool, async |db| {
            ledger.run(db, "INSERT INTO ledger DEFAULT VALUES").await?;
            sqlx::query("SELECT $1").bind(note).execute(&mut *db).await?;
            Ok(attempt())
        })
        .await
    }
    let task = tokio::spawn(async {
        let (pool, ledger) = (losing("INSERT", Loss::Cut).await, Ledger::new().await);
        (pay(&pool, &ledger, "rent").await.unwrap(), ledger.rows().await)
    });
    assert_eq!(task.await.unwrap(), (2, 1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_transaction_whose_closure_fails_is_rolled_back_and_retried_by_the_builder_in_a_spawned_task() {
    let task = tokio::spawn(async {
        let (pool, ledger, subject) = (pool(), Ledger::new().await, retrying());
        let pay = || {
            transaction(&pool, async |db| {
                ledger.run(db, "INSERT INTO ledger DEFAULT VALUES").await?;
                if attempt() < 3 { reset() } else { Ok(attempt()) }
            })
        };
        (subject.policy().run(pay).await.unwrap(), ledger.rows().await)
    });
    assert_eq!(task.await.unwrap(), (3, 1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_connection_that_breaks_at_the_commit_is_retried_at_no_depth_whoever_vouches() {
    for [outer, inner] in [[retrying(), retrying()], [vouching(), vouching()], [retrying(), vouching()]] {
        let (pool, ledger) = (losing("COMMIT", Loss::Cut).await, Ledger::new().await);
        let paid = outer.policy().run(|| inner.policy().run(|| ledger.pay(&pool))).await;
        assert!(matches!(paid, Err(Error::Io(_))), "{paid:?}");
        assert_eq!((ledger.rows().await, inner.counts().attempts), (1, 1));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_timeout_at_the_commit_is_neither_retried_nor_hedged() {
    let vouching = guarded(|policy| policy.retry(Retry::new().idempotent(true)).timeout(secs(2)));
    // Its attempts overlap from the start.
    let hedging = guarded(|policy| policy.hedge(Hedge::new().after(ms(1)).max(3)).timeout(secs(2)));
    for subject in [vouching, hedging] {
        let (pool, ledger) = (losing("COMMIT", Loss::Silence).await, Ledger::new().await);
        let error = subject.policy().run(|| ledger.pay(&pool)).await.unwrap_err();
        let rejection = Rejection::find(&error).unwrap();
        assert_eq!((rejection.kind(), rejection.may_have_run()), (RejectionKind::TimedOut, true));
        assert_eq!(ledger.rows().await, 1);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn of_hedged_transactions_that_are_ready_together_only_one_commits() {
    let (pool, ledger, both_are_ready) = (pool(), Ledger::new().await, Barrier::new(2));
    let subject = guarded(|policy| policy.hedge(Hedge::new().after(ms(1)).max(1)));
    let pay = || {
        transaction(&pool, async |db| {
            ledger.run(db, "INSERT INTO ledger DEFAULT VALUES").await?;
            both_are_ready.wait().await;
            Ok::<_, Error>(())
        })
    };
    subject.policy().run(pay).await.unwrap();
    pool.close().await;
    assert_eq!((ledger.rows().await, subject.counts().attempts), (1, 2));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_serialization_failure_that_the_commit_reports_is_retried_from_any_depth() {
    const BEGIN: &str = "BEGIN ISOLATION LEVEL SERIALIZABLE";
    const SKEW: &str = "INSERT INTO ledger SELECT count(*) + 10 * txid_current() FROM ledger";
    let (pool, ledger, outer, inner) = (pool(), Ledger::new().await, retrying(), guarded(|policy| policy));
    let pay = |meets_rival| {
        let (pool, ledger) = (&pool, &ledger);
        async move {
            let mut ours = pool.begin_with(BEGIN).await?;
            ledger.run(&mut ours, SKEW).await.unwrap();
            if meets_rival {
                ledger.run(&mut connect().await, &format!("{BEGIN}; {SKEW}; COMMIT")).await.unwrap();
            }
            commit(ours).await
        }
    };
    let call = outer.policy().run(|| {
        let meets_rival = attempt() == 1;
        inner.policy().run(move || pay(meets_rival))
    });
    let mut codes = Vec::new();
    call.on_retry(|error, _| codes.push(error.as_database_error().unwrap().code().unwrap().into_owned()))
        .await
        .unwrap();
    assert_eq!((codes, ledger.rows().await), (vec!["40001".to_owned()], 2));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_failure_after_the_commit_is_retried_only_by_a_call_that_vouches() {
    for (subject, rows) in [(retrying(), 1), (vouching(), 4)] {
        let (pool, ledger) = (pool(), Ledger::new().await);
        subject.policy().run(|| async { ledger.pay(&pool).await.and(reset::<()>()) }).await.unwrap_err();
        assert_eq!(ledger.rows().await, rows);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_that_a_constraint_refuses_is_no_unsafe_step() {
    let (pool, ledger, subject) = (pool(), Ledger::new().await, retrying());
    let body = || async {
        let paid = transaction(&pool, async |db| {
            ledger.run(db, "INSERT INTO ledger VALUES (1), (1)").await.unwrap();
            Ok::<_, Error>(())
        });
        assert!(paid.await.unwrap_err().as_database_error().unwrap().is_unique_violation());
        reset::<()>()
    };
    subject.policy().run(body).await.unwrap_err();
    assert_eq!((subject.counts().attempts, ledger.rows().await), (4, 0));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_that_succeeds_lifts_neither_the_doubt_about_another_nor_stop_retries() {
    let (broken, pool, ledger) = (losing("COMMIT", Loss::Cut).await, pool(), Ledger::new().await);
    let both = || async {
        let (lost, kept) = tokio::join!(ledger.pay(&broken), ledger.pay(&pool));
        kept.and(lost)
    };
    vouching().policy().run(both).await.unwrap_err();
    assert_eq!(ledger.rows().await, 2);

    let stopped = || async {
        resilience::stop_retries();
        ledger.pay(&pool).await.and(reset::<()>())
    };
    vouching().policy().run(stopped).await.unwrap_err();
    assert_eq!(ledger.rows().await, 3);
}
