//! These run against the server at `RESILIENCE_TEST_MARIADB`, which `.ci/with-mariadb` starts. They change its global
//! settings, so they run one at a time.

use resilience::sqlx::transaction;
use resilience::{Classify, Verdict};
use services_tests::retrying;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError};
use sqlx::{Connection, Executor, MySqlConnection, MySqlPool, query, query_scalar};

fn options() -> MySqlConnectOptions {
    std::env::var("RESILIENCE_TEST_MARIADB").expect("run this through .ci/with-mariadb").parse().unwrap()
}

async fn connect() -> MySqlConnection {
    MySqlConnection::connect_with(&options()).await.unwrap()
}

#[track_caller]
fn assert_answer(error: sqlx::Error, number: u16, verdict: Verdict) {
    let answer = error.as_database_error().map(|answer| answer.downcast_ref::<MySqlDatabaseError>().number());
    assert_eq!((answer, error.classify()), (Some(number), verdict), "{error}");
    assert_eq!(error.classify().kind(), Some(&*format!("MySQL {number}")));
    assert_eq!(anyhow::Error::from(error).context("while testing").classify(), verdict);
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn each_answer_to_a_statement_has_its_verdict() {
    for (sql, number, verdict) in [
        ("CREATE TEMPORARY TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (1)", 1062, Verdict::permanent()),
        ("SELEKT", 1064, Verdict::permanent()),
        ("SET no_such_setting = 1", 1193, Verdict::permanent()),
        ("SELECT 1 INTO OUTFILE '/elsewhere'", 1290, Verdict::permanent()),
        ("SET STATEMENT max_statement_time = 0.05 FOR SELECT sleep(20)", 1969, Verdict::transient()),
        ("KILL QUERY connection_id()", 1317, Verdict::transient()),
        ("KILL connection_id()", 1927, Verdict::transient()),
        ("CREATE TABLE r (id int); START TRANSACTION READ ONLY; DELETE FROM r", 1792, Verdict::transient()),
        ("SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1030", 1030, Verdict::fatal()),
        ("SIGNAL SQLSTATE '08S01' SET MYSQL_ERRNO = 1153", 1153, Verdict::permanent()),
        ("SIGNAL SQLSTATE '08S01' SET MYSQL_ERRNO = 1047", 1047, Verdict::transient()),
    ] {
        assert_answer(connect().await.execute(sql).await.expect_err(sql), number, verdict);
    }
    let unbound = query("SELECT ?").execute(&mut connect().await).await.unwrap_err();
    assert_eq!(unbound.classify(), Verdict::permanent().not_sent());
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn a_lock_wait_timeout_retries_the_whole_transaction_and_is_not_counted() {
    let (mut holder, pool) = (connect().await, MySqlPool::connect_lazy_with(options()));
    holder.execute("CREATE TABLE stock AS SELECT 9 AS n; CREATE TABLE orders (id int)").await.unwrap();
    holder.execute("BEGIN; SELECT * FROM stock FOR UPDATE").await.unwrap();
    let (subject, holder) = (retrying(), tokio::sync::Mutex::new(holder));
    let place = || {
        transaction(&pool, async |db| {
            db.execute("SET innodb_lock_wait_timeout = 0; INSERT INTO orders VALUES (1)").await?;
            if resilience::attempt() == Some(3) {
                holder.lock().await.execute("ROLLBACK").await?;
            }
            db.execute("UPDATE stock SET n = n - 1").await
        })
    };
    let is_lock_wait = |error: &sqlx::Error, _| assert!(error.to_string().contains("1205 (HY000)"), "{error}");
    subject.policy().run(place).on_retry(is_lock_wait).await.unwrap();
    let orders: i64 = query_scalar("SELECT count(*) FROM orders").fetch_one(&pool).await.unwrap();
    assert_eq!((orders, subject.counts().attempts, subject.window()), (1, 3, (1, 0)));
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn a_deadlock_is_a_conflict() {
    let (mut one, mut two) = (connect().await, connect().await);
    one.execute("CREATE TABLE a AS SELECT 1 AS n; CREATE TABLE b AS SELECT 1 AS n").await.unwrap();
    one.execute("BEGIN; DELETE FROM a").await.unwrap();
    two.execute("BEGIN; DELETE FROM b").await.unwrap();
    let (one, two) = tokio::join!(one.execute("DELETE FROM b"), two.execute("DELETE FROM a"));
    assert_answer(one.and(two).unwrap_err(), 1213, Verdict::conflict());
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn a_server_that_is_read_only_is_transient_and_an_unknown_database_permanent() {
    let mut root = connect().await;
    root.execute("CREATE USER app; GRANT ALL ON test.* TO app; SET GLOBAL read_only = 1").await.unwrap();
    let mut app = MySqlConnection::connect_with(&options().username("app")).await.unwrap();
    let refused = app.execute("CREATE TABLE refused (id int)").await;
    root.execute("SET GLOBAL read_only = 0").await.unwrap();
    assert_answer(refused.unwrap_err(), 1290, Verdict::transient());
    let missing = MySqlConnection::connect_with(&options().database("missing")).await;
    assert_answer(missing.unwrap_err(), 1049, Verdict::permanent());
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn too_many_connections_is_transient() {
    let mut open = vec![connect().await];
    open[0].execute("SET GLOBAL max_connections = 10").await.unwrap();
    let error = loop {
        match MySqlConnection::connect_with(&options()).await {
            Ok(connection) => open.push(connection),
            Err(error) => break error,
        }
    };
    open[0].execute("SET GLOBAL max_connections = DEFAULT").await.unwrap();
    assert_answer(error, 1040, Verdict::transient());
}
