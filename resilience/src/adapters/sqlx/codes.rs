//! What the error codes of PostgreSQL, MySQL and SQLite mean.

use sqlx::error::DatabaseError;

use crate::base::classify::{FailureKind, Verdict};

/// Words of the outages that PgBouncer reports, all of them as protocol violations.
const POOLER_OUTAGE: [&str; 5] = ["connect", "crashed", "login", "shutting down", "timeout"];

pub(super) fn by_code(answer: &dyn DatabaseError) -> Verdict {
    let (code, message) = (answer.code().unwrap_or_default(), answer.message());
    if let Some(number) = mysql_number(answer) {
        let verdict = by_mysql_number(number, message).unwrap_or_else(|| by_sqlstate(&code, message));
        return verdict.of_kind(FailureKind::spelt(format_args!("MySQL {number}")));
    }
    // An SQLSTATE has five characters, and SQLite's result codes have at most four digits.
    match code.parse() {
        Ok(number) if code.len() < 5 => {
            by_sqlite_code(number).of_kind(FailureKind::spelt(format_args!("SQLite {number}")))
        }
        _ => by_sqlstate(&code, message).of_kind(FailureKind::spelt(format_args!("SQLSTATE {code:.5}"))),
    }
}

/// The names are those of PostgreSQL's appendix of error codes.
fn by_sqlstate(state: &str, message: &str) -> Verdict {
    match (state.get(..2).unwrap_or_default(), state) {
        // serialization_failure, deadlock_detected, lock_not_available
        (_, "40001" | "40P01" | "55P03") => Verdict::conflict(),
        // statement_completion_unknown, system errors, internal errors
        (_, "40003") | ("58" | "XX", _) => Verdict::fatal(),
        // protocol_violation, which a missing `bind` is
        (_, "08P01") if !POOLER_OUTAGE.iter().any(|word| message.contains(word)) => Verdict::permanent(),
        // configuration_limit_exceeded: a statement that outgrows `temp_file_limit` will do so again
        (_, "53400") => Verdict::permanent(),
        // read_only_sql_transaction, as on a primary that has been demoted, and the two timeouts of a transaction
        (_, "25006" | "25P03" | "25P04") => Verdict::transient(),
        // Connection exceptions, insufficient resources, and interventions: shutdown, start-up, `statement_timeout`
        ("08" | "53" | "57", _) => Verdict::transient(),
        _ => Verdict::permanent(),
    }
}

/// The driver prints `1205 (HY000): message` or `1040: message`. To ask for its type would build it for every user.
fn mysql_number(answer: &dyn DatabaseError) -> Option<u16> {
    let text = answer.to_string();
    let label = text.strip_suffix(answer.message())?.strip_suffix(": ")?;
    label.split(' ').next()?.parse().ok()
}

/// For MySQL and MariaDB, which give most errors the SQLSTATE HY000. `None` leaves it to the SQLSTATE.
fn by_mysql_number(number: u16, message: &str) -> Option<Verdict> {
    Some(match number {
        // A row that changed since it was read, a lock wait timeout, deadlocks, `NOWAIT`, a rollback by the group
        1020 | 1205 | 1213 | 1614 | 3058 | 3572 | 3101 => Verdict::conflict(),
        // A table that changed under the statement
        1412 | 1615 => Verdict::conflict(),
        // No room: on disk, in memory, or for connections, threads or transactions
        1021 | 1114 | 1037 | 1041 | 1040 | 1203 | 1226 | 1135 | 1637 => Verdict::transient(),
        // A shutdown, offline mode, a kill, a statement's timeout
        1053 | 3032 | 1317 | 1927 | 1969 | 3024 => Verdict::transient(),
        // A server that is read-only, as after a failover. Other options than `read_only` give 1290 too.
        1792 | 1836 => Verdict::transient(),
        1290 if message.contains("read-only") || message.contains("read_only") => Verdict::transient(),
        // MySQL has closed an idle connection. To MariaDB this number is a missing trigger.
        4031 if message.contains("inactivity") => Verdict::transient(),
        // A proxy cannot reach the server, or has lost it.
        2002 | 2003 | 2006 | 2013 | 9001 => Verdict::transient(),
        // Failed reads and writes, corruption, a failed commit, an internal error, a host that is blocked
        1024 | 1026 | 1030 | 1034 | 1194 | 1195 | 1712 | 1180 | 1815 | 1129 => Verdict::fatal(),
        // A packet above `max_allowed_packet`, whose SQLSTATE is a broken connection's
        1153 => Verdict::permanent(),
        _ => return None,
    })
}

/// The low byte of an extended result code is the primary one.
fn by_sqlite_code(extended: u16) -> Verdict {
    match extended & 0xff {
        // BUSY, LOCKED, PROTOCOL, SCHEMA
        5 | 6 | 15 | 17 => Verdict::conflict(),
        // NOMEM, IOERR, FULL, CANTOPEN
        7 | 10 | 13 | 14 => Verdict::transient(),
        // INTERNAL, CORRUPT, NOTADB
        2 | 11 | 26 => Verdict::fatal(),
        _ => Verdict::permanent(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_that_stands_for_two_things_is_told_by_its_message() {
        assert_eq!(by_sqlstate("08P01", "query_wait_timeout"), Verdict::transient());
        assert_eq!(by_sqlstate("08P01", "bind message supplies 0 parameters"), Verdict::permanent());
        for (number, message, verdict) in [
            (1290, "running with the --read-only option", Some(Verdict::transient())),
            (1290, "running with the --super_read_only option", Some(Verdict::transient())),
            (1290, "running with the --secure-file-priv option", None),
            (4031, "disconnected by the server because of inactivity", Some(Verdict::transient())),
            (4031, "Referenced trigger does not exist", None),
        ] {
            assert_eq!(by_mysql_number(number, message), verdict, "{message}");
        }
    }
}
