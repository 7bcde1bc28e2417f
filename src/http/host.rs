//! Refuses a request that is addressed to a name which is not ours.
//!
//! Any web page can point a name of its own at this address, and its scripts may then read the answers. The
//! `Host` header gives that away. An IP address cannot be pointed elsewhere, so every one is allowed.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

/// The names that the server answers to, at any port: a proxy or a tunnel may change that.
#[derive(Clone)]
pub struct Hosts(Arc<[String]>);

impl Hosts {
    /// `localhost`, the name in the address that it listens on, and `others`.
    pub fn new(listen_addr: &str, others: &[Authority]) -> Self {
        let own = listen_addr.parse::<Authority>().ok();
        let names = own.iter().chain(others).map(name_in);
        Self(names.chain(["localhost".into()]).collect())
    }

    fn allows(&self, host: &[u8]) -> bool {
        let Ok(host) = Authority::try_from(host) else { return false };
        let name = name_in(&host);
        let is_address = name.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>().is_ok();
        !host.as_str().contains('@') && (is_address || self.0.contains(&name))
    }
}

fn name_in(authority: &Authority) -> String {
    let name = authority.host();
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

pub(super) async fn check(State(hosts): State<Hosts>, request: Request, next: Next) -> Response {
    if request.headers().get(header::HOST).is_some_and(|host| hosts.allows(host.as_bytes())) {
        return next.run(request).await;
    }
    let refusal = "This server does not answer to that host name. Use its IP address, or add the name to --http-host.\n";
    (StatusCode::FORBIDDEN, refusal).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_and_our_names_pass() {
        let hosts = Hosts::new("replica.test:8600", &["Proxy.test".parse().unwrap()]);
        for ours in ["127.0.0.1:8600", "[::1]:9", "LOCALHOST", "replica.test.:80", "proxy.test"] {
            assert!(hosts.allows(ours.as_bytes()), "{ours}");
        }
        for other in
            ["", "other.test", "localhost.other.test", "127.0.0.1.other.test", "other.test@localhost", "a b"]
        {
            assert!(!hosts.allows(other.as_bytes()), "{other}");
        }
    }
}
