//! These run against the server at `RESILIENCE_TEST_POSTGRES`, which `.ci/with-postgres` starts.

use futures_util::future::join_all;
use resilience::{Classify, Retry, Verdict};
use services_tests::{guarded, retrying};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, query, query_scalar};
use tests::ms;
use tokio::net::TcpSocket;
use tokio::sync::Barrier;

pub fn options() -> PgConnectOptions {
    std::env::var("RESILIENCE_TEST_POSTGRES").expect("run this through .ci/with-postgres").parse().unwrap()
}

pub async fn connect() -> PgConnection {
    PgConnection::connect_with(&options()).await.unwrap()
}

#[track_caller]
fn assert_answer(error: sqlx::Error, sqlstate: &str, verdict: Verdict) {
    assert_eq!(error.as_database_error().and_then(|answer| answer.code()).as_deref(), Some(sqlstate), "{error}");
    assert_eq!(error.classify(), verdict, "{error}");
    assert_eq!(anyhow::Error::from(error).context("while testing").classify(), verdict);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn transactions_that_race_are_retried_until_each_has_committed_once() {
    const WRITERS: usize = 4;
    connect().await.execute("CREATE TABLE counter AS SELECT 0 AS n").await.unwrap();
    let subject = guarded(|policy| policy.retry(Retry::new().max(50).delay(ms(1)).max_delay(ms(20))));
    let all_have_read = Barrier::new(WRITERS);
    let increment = || async {
        let mut db = connect().await;
        let mut transaction = db.begin_with("BEGIN ISOLATION LEVEL SERIALIZABLE").await?;
        let n: i32 = query_scalar("SELECT n FROM counter").fetch_one(&mut *transaction).await?;
        if resilience::attempt() == Some(1) {
            all_have_read.wait().await;
        }
        query("UPDATE counter SET n = $1").bind(n + 1).execute(&mut *transaction).await?;
        transaction.commit().await
    };
    join_all((0..WRITERS).map(|_| subject.policy().run(increment))).await.into_iter().for_each(Result::unwrap);

    let n: i32 = query_scalar("SELECT n FROM counter").fetch_one(&mut connect().await).await.unwrap();
    assert_eq!((n as usize, subject.window()), (WRITERS, (WRITERS as u64, 0)));
    assert!(subject.counts().retries >= WRITERS as u64 - 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_deadlock_and_a_lock_timeout_are_conflicts() {
    let (mut one, mut two) = (connect().await, connect().await);
    one.execute("BEGIN; SELECT pg_advisory_xact_lock(1)").await.unwrap();
    two.execute("BEGIN; SELECT pg_advisory_xact_lock(2)").await.unwrap();
    let impatient = connect().await.execute("SET lock_timeout = 1; SELECT pg_advisory_xact_lock(1)").await;
    assert_answer(impatient.unwrap_err(), "55P03", Verdict::conflict());

    let (one, two) =
        tokio::join!(one.execute("SELECT pg_advisory_xact_lock(2)"), two.execute("SELECT pg_advisory_xact_lock(1)"));
    assert_answer(one.and(two).unwrap_err(), "40P01", Verdict::conflict());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn each_answer_to_a_statement_has_its_verdict() {
    for (sql, sqlstate, verdict) in [
        ("CREATE TEMP TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (1)", "23505", Verdict::permanent()),
        ("SELEKT", "42601", Verdict::permanent()),
        ("SELECT 1 / 0", "22012", Verdict::permanent()),
        ("SET statement_timeout = 1; SELECT pg_sleep(60)", "57014", Verdict::transient()),
        ("SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(60)", "57P01", Verdict::transient()),
        ("DO $$ BEGIN RAISE connection_failure; END $$", "08006", Verdict::transient()),
        ("DO $$ BEGIN RAISE cannot_connect_now; END $$", "57P03", Verdict::transient()),
        ("DO $$ BEGIN RAISE statement_completion_unknown; END $$", "40003", Verdict::fatal()),
        ("DO $$ BEGIN RAISE data_corrupted; END $$", "XX001", Verdict::fatal()),
        // As a number this would be SQLite's BUSY.
        ("DO $$ BEGIN RAISE SQLSTATE '00005'; END $$", "00005", Verdict::permanent()),
    ] {
        assert_answer(connect().await.execute(sql).await.unwrap_err(), sqlstate, verdict);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn too_many_connections_is_transient_and_an_unknown_database_permanent() {
    connect().await.execute("CREATE ROLE limited LOGIN CONNECTION LIMIT 0").await.unwrap();
    let refusal = async |options| PgConnection::connect_with(&options).await.unwrap_err();
    assert_answer(refusal(options().username("limited")).await, "53300", Verdict::transient());
    assert_answer(refusal(options().database("missing")).await, "3D000", Verdict::permanent());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_write_that_is_not_idempotent_is_not_repeated_when_a_later_statement_finds_no_connection() {
    connect().await.execute("CREATE TABLE payments (id serial)").await.unwrap();
    let refusing = TcpSocket::new_v4().unwrap();
    refusing.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let down = options().port(refusing.local_addr().unwrap().port());
    let down = PgPoolOptions::new().acquire_timeout(ms(50)).connect_lazy_with(down);

    let subject = guarded(|policy| policy.retry(Retry::new().delay(ms(1)).idempotent(false)));
    let pay = || async {
        connect().await.execute("INSERT INTO payments DEFAULT VALUES").await?;
        down.execute("SELECT 1").await
    };
    assert!(matches!(subject.policy().run(pay).await, Err(sqlx::Error::PoolTimedOut)));
    let payments: i64 = query_scalar("SELECT count(*) FROM payments").fetch_one(&mut connect().await).await.unwrap();
    assert_eq!((payments, subject.window()), (1, (1, 1)));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_statements_own_mistakes_are_sent_once_and_are_no_failures() {
    let (subject, pool) = (retrying(), PgPoolOptions::new().connect_lazy_with(options()));
    let unbound = subject.policy().run(|| query("SELECT $1::int").execute(&pool)).await;
    assert_answer(unbound.unwrap_err(), "08P01", Verdict::permanent());

    let sort =
        "SET LOCAL temp_file_limit = 0; SET LOCAL work_mem = 64; SELECT generate_series(1, 99999) ORDER BY 1 DESC";
    assert_answer(subject.policy().run(|| pool.execute(sort)).await.unwrap_err(), "53400", Verdict::permanent());

    let overbound = || (0..70_000).fold(query("SELECT 1"), |query, value| query.bind(value)).execute(&pool);
    assert_eq!(subject.policy().run(overbound).await.unwrap_err().classify(), Verdict::permanent().not_sent());
    assert_eq!((subject.counts().attempts, subject.window()), (3, (2, 0)));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_server_that_is_read_only_or_ends_an_idle_transaction_is_transient() {
    let mut db = connect().await;
    db.execute("SET default_transaction_read_only = on").await.unwrap();
    assert_answer(db.execute("CREATE TABLE refused ()").await.unwrap_err(), "25006", Verdict::transient());

    db.execute("SET idle_in_transaction_session_timeout = 1; BEGIN").await.unwrap();
    let error = loop {
        tokio::time::sleep(ms(50)).await;
        if let Err(error) = db.execute("SELECT 1").await {
            break error;
        }
    };
    assert_answer(error, "25P03", Verdict::transient());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_poolers_outage_is_transient_though_it_has_the_code_of_a_missing_bind() {
    for message in ["no more connections allowed (max_client_conn)", "query_wait_timeout", "server conn crashed?"] {
        let raise = AssertSqlSafe(format!("DO $$ BEGIN RAISE protocol_violation USING MESSAGE = '{message}'; END $$"));
        assert_answer(connect().await.execute(raise).await.unwrap_err(), "08P01", Verdict::transient());
    }
}
