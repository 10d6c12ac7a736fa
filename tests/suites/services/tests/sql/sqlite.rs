use std::path::Path;
use std::time::Duration;

use resilience::{Classify, Verdict, resilient};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Connection, Executor, SqliteConnection, query_scalar};
use tower::BoxError;

async fn open(directory: &Path) -> sqlx::Result<SqliteConnection> {
    let options = SqliteConnectOptions::new().filename(directory.join("db")).create_if_missing(true);
    let mut db = SqliteConnection::connect_with(&options.busy_timeout(Duration::ZERO)).await?;
    db.execute("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY CHECK (id > 0))").await?;
    Ok(db)
}

#[tokio::test]
async fn a_statements_own_faults_are_permanent() {
    let directory = tempfile::tempdir().unwrap();
    let mut db = open(directory.path()).await.unwrap();
    for sql in [
        "INSERT INTO orders VALUES (1), (1)",
        "INSERT INTO orders VALUES (0)",
        "SELEKT",
        "SELECT id FROM missing",
        "SELECT id FROM orders",
        "SELECT 'text'",
    ] {
        let error = query_scalar::<_, i64>(sql).fetch_one(&mut db).await.unwrap_err();
        assert_eq!(error.classify(), Verdict::permanent(), "{sql}: {error}");
    }
}

#[tokio::test]
async fn a_write_that_meets_a_lock_is_retried_lands_once_and_is_not_counted() {
    #[resilient(circuit = "sqlite", retry(delay = "1ms"))]
    async fn insert(db: &mut SqliteConnection, rival: &mut SqliteConnection) -> anyhow::Result<u32> {
        if resilience::attempt() == Some(3) {
            rival.execute("ROLLBACK").await?;
        }
        db.execute("INSERT INTO orders DEFAULT VALUES").await?;
        Ok(resilience::attempt().unwrap())
    }
    let directory = tempfile::tempdir().unwrap();
    let (mut db, mut rival) = (open(directory.path()).await.unwrap(), open(directory.path()).await.unwrap());
    rival.execute("BEGIN IMMEDIATE").await.unwrap();

    assert_eq!(insert(&mut db, &mut rival).await.unwrap(), 3);
    assert_eq!(query_scalar::<_, i64>("SELECT count(*) FROM orders").fetch_one(&mut db).await.unwrap(), 1);
    assert_eq!(resilience::registry().snapshot().circuit("sqlite").unwrap().failures, 0);
}

#[tokio::test]
async fn a_stale_snapshot_is_a_conflict() {
    let directory = tempfile::tempdir().unwrap();
    let (mut db, mut rival) = (open(directory.path()).await.unwrap(), open(directory.path()).await.unwrap());
    db.execute("PRAGMA journal_mode = WAL; BEGIN; SELECT * FROM orders").await.unwrap();
    rival.execute("INSERT INTO orders VALUES (1)").await.unwrap();
    let error = db.execute("INSERT INTO orders VALUES (2)").await.unwrap_err();
    assert_eq!(error.as_database_error().unwrap().code().unwrap(), "517");
    assert_eq!(error.classify(), Verdict::conflict());
}

#[tokio::test]
async fn a_full_or_missing_database_is_transient_and_a_corrupt_one_fatal() {
    let directory = tempfile::tempdir().unwrap();
    assert_eq!(open(&directory.path().join("unmounted")).await.unwrap_err().classify(), Verdict::transient());

    let mut db = open(directory.path()).await.unwrap();
    let full = db.execute("PRAGMA max_page_count = 1; CREATE TABLE more (id)").await.unwrap_err();
    assert_eq!(full.classify(), Verdict::transient());
    db.close().await.unwrap();

    std::fs::write(directory.path().join("db"), "junk".repeat(1000)).unwrap();
    assert_eq!(open(directory.path()).await.unwrap_err().classify(), Verdict::fatal());
}

#[tokio::test]
async fn the_databases_answer_is_found_beneath_a_transparent_error_that_is_not_derived() {
    #[derive(Debug, thiserror::Error)]
    #[error(transparent)]
    struct Hidden(sqlx::Error);

    let directory = tempfile::tempdir().unwrap();
    let error = open(directory.path()).await.unwrap().execute("INSERT INTO orders VALUES (0)").await.unwrap_err();
    assert_eq!(BoxError::from(Hidden(error)).classify(), Verdict::permanent());
}

#[tokio::test]
async fn a_failures_kind_is_the_databases_code() {
    let directory = tempfile::tempdir().unwrap();
    let (mut first, mut second) = (open(directory.path()).await.unwrap(), open(directory.path()).await.unwrap());
    first.execute("BEGIN IMMEDIATE").await.unwrap();
    assert_eq!(second.execute("BEGIN IMMEDIATE").await.unwrap_err().classify().kind(), Some("SQLite 5"));
}
