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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::reqwest::requests::origin;

    #[test]
    fn a_url_keeps_its_own_path_and_query_on_a_replica_and_loses_the_replicas_credentials() {
        let [url, replica] =
            ["http://stock/items/7?a=b", "https://user:secret@10.0.0.1:8443/v1/?x=y"].map(|url| url.parse().unwrap());
        assert_eq!(on_replica(&url, &replica).as_str(), "https://10.0.0.1:8443/v1/items/7?a=b");
    }

    #[test]
    fn an_origin_has_no_credentials() {
        for url in ["https://user@shop.test/a", "https://:secret@shop.test/a", "https://shop.test:443/a?b#c"] {
            assert_eq!(origin(&url.parse().unwrap()), "https://shop.test");
        }
    }
}
