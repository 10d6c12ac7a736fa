//! A proxy on loopback that lets one statement reach PostgreSQL, and loses its answer.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use sqlx::PgPool;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::postgres::options;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    Cut,
    Silence,
}

/// A pool that never hears the answer to the first statement that has `word` in it.
pub async fn losing(word: &'static str, loss: Loss) -> PgPool {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, is_armed) = (listener.local_addr().unwrap().port(), Arc::new(AtomicBool::new(true)));
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let is_armed = is_armed.clone();
            let is_target =
                move |sent: &[u8]| String::from_utf8_lossy(sent).contains(word) && is_armed.swap(false, SeqCst);
            tokio::spawn(relay(client, is_target, loss));
        }
    });
    PgPool::connect_lazy_with(options().port(port))
}

async fn relay(mut client: TcpStream, is_target: impl Fn(&[u8]) -> bool, loss: Loss) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", options().get_port())).await?;
    let (mut request, mut answer, mut is_doomed) = (Vec::new(), Vec::new(), false);
    loop {
        tokio::select! {
            read = client.read_buf(&mut request) => {
                if read? == 0 {
                    return Ok(());
                }
                is_doomed |= is_target(&request);
                server.write_all(&std::mem::take(&mut request)).await?;
            }
            read = server.read_buf(&mut answer) => {
                if read? == 0 || (is_doomed && loss == Loss::Cut) {
                    return Ok(());
                }
                if !is_doomed {
                    client.write_all(&answer).await?;
                }
                answer.clear();
            }
        }
    }
}
