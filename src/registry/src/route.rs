//! The way to a registry: HTTPS or plain HTTP, and through which proxy.

use oci_client::client::{ClientConfig, ClientProtocol};

/// The client follows a redirect, or sends credentials for a token, to any URL. So plain HTTP is given
/// a proxy of a kind that the client is built without, which fails before any lookup or connection.
const DEAD_END: &str = "socks5://plain-http.invalid";
/// The client's cause for a request that met [`DEAD_END`]. It gives that no type of its own.
pub const MET_DEAD_END: &str = "unsupported scheme socks5";
const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

#[derive(Clone, Copy)]
pub enum Route {
    Remote,
    /// No proxy is used, as it would reach its own loopback.
    Loopback,
    PlainLoopback,
}

impl Route {
    /// `variable` reads the environment.
    pub fn config(self, variable: impl Fn(&str) -> Option<String>) -> ClientConfig {
        let first = |names: &[&str]| {
            (names.iter()).find_map(|name| variable(name).filter(|it| !it.is_empty()))
        };
        let mut config = ClientConfig {
            http_proxy: Some(DEAD_END.into()),
            ..ClientConfig::default()
        };
        match self {
            Self::Remote => {
                config.https_proxy = first(&["HTTPS_PROXY", "https_proxy"]);
                // The hosts in this list bypass the dead end too, so it is given only if it is needed.
                let exceptions = first(&["NO_PROXY", "no_proxy"]);
                config.no_proxy = exceptions.filter(|_| config.https_proxy.is_some());
            }
            Self::Loopback => {}
            Self::PlainLoopback => {
                config.protocol = ClientProtocol::Http;
                config.no_proxy = Some(LOOPBACK.into());
            }
        }
        config
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_remote_registry_gets_the_proxy_and_its_exceptions() {
        let proxies = |route: Route, set: &[&str]| {
            let config = route.config(|name| set.contains(&name).then(|| format!("${name}")));
            [config.https_proxy, config.no_proxy].map(Option::unwrap_or_default)
        };
        let both = ["https_proxy", "NO_PROXY"];
        assert_eq!(proxies(Route::Remote, &both), ["$https_proxy", "$NO_PROXY"]);
        assert_eq!(proxies(Route::Remote, &["NO_PROXY"]), ["", ""]);
        assert_eq!(proxies(Route::Loopback, &both), ["", ""]);
        assert_eq!(proxies(Route::PlainLoopback, &both), ["", LOOPBACK]);
    }
}
