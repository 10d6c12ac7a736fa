//! Sends the requests for one host to its replicas.

use reqwest::Url;

use crate::api::replicas::Replicas;
use crate::base::rejection::Rejection;

#[derive(Clone)]
pub(super) struct Route {
    host: Box<str>,
    replicas: Replicas<Url>,
}

impl Route {
    pub fn new(host: &str, replicas: Replicas<Url>) -> Self {
        Self { host: host.into(), replicas }
    }

    pub fn is_for(&self, url: &Url) -> bool {
        url.host_str().is_some_and(|host| host.eq_ignore_ascii_case(&self.host))
    }

    /// Picks a replica for the running attempt, and points the URL at it.
    pub fn direct(&self, url: &mut Url) -> Result<(), Rejection> {
        *url = on_replica(url, &*self.replicas.pick()?);
        Ok(())
    }

    /// Whether a request for `url` may have been `sent` there.
    pub fn leads(&self, url: &Url, sent: &Url) -> bool {
        self.replicas.any(|replica| on_replica(url, replica) == *sent)
    }
}

fn on_replica(url: &Url, replica: &Url) -> Url {
    let mut sent = replica.clone();
    sent.set_path(&[replica.path().trim_end_matches('/'), url.path()].concat());
    sent.set_query(url.query());
    sent.set_fragment(url.fragment());
    // reqwest makes a header of these only as it builds a request. They fail only where there are none to remove.
    let _ = (sent.set_username(""), sent.set_password(None));
    sent
}
