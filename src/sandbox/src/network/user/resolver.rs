//! The guest's name servers, from the host's.

use std::net::Ipv4Addr;

use resolv_conf::{Config, ScopedIp};

use super::NAME_SERVER;

#[derive(Debug, PartialEq)]
pub struct Resolver {
    pub name_servers: Vec<Ipv4Addr>,
    /// The other lines of the guest's `resolv.conf`.
    pub settings: String,
}

impl Resolver {
    /// From the host's `resolv.conf`. passt forwards to the first IPv4 server there, which is how the
    /// guest gets to one on the loopback. The others serve only if the guest `can_reach` them.
    pub fn like_the_hosts(file: &[u8], mut can_reach: impl FnMut(Ipv4Addr) -> bool) -> Self {
        let (config, _) = Config::parse_with_errors(file);
        let addresses = config.nameservers.iter().filter_map(|server| match server {
            ScopedIp::V4(address) => Some(*address),
            ScopedIp::V6(..) => None,
        });
        let for_guest = |(index, address)| match can_reach(address) {
            true => Some(address),
            false => (index == 0).then_some(NAME_SERVER),
        };
        let mut name_servers: Vec<_> = addresses.enumerate().filter_map(for_guest).collect();
        if name_servers.is_empty() {
            name_servers.push(NAME_SERVER);
        }
        let domains: Vec<_> = config
            .get_last_search_or_domain()
            .map(String::as_str)
            .collect();
        let mut settings = format!("options ndots:{}\n", config.ndots);
        if !domains.is_empty() {
            settings += &format!("search {}\n", domains.join(" "));
        }
        Self {
            name_servers,
            settings,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn servers(file: &str) -> Vec<String> {
        let resolver = Resolver::like_the_hosts(file.as_bytes(), |it| !it.is_loopback());
        resolver
            .name_servers
            .iter()
            .map(Ipv4Addr::to_string)
            .collect()
    }

    #[test]
    fn only_the_first_server_is_forwarded_to_and_only_if_it_is_out_of_reach() {
        let file = "nameserver ::1\nnameserver 127.0.0.53\nnonsense\nnameserver 127.0.0.1\nnameserver 192.0.2.1";
        assert_eq!(servers(file), ["10.0.2.3", "192.0.2.1"]);
        assert_eq!(
            servers("nameserver 192.0.2.1\r\nnameserver 127.0.0.1\r\n"),
            ["192.0.2.1"]
        );
        assert_eq!(servers(""), ["10.0.2.3"]);
    }

    #[test]
    fn short_names_mean_what_they_do_on_the_host() {
        let resolver =
            Resolver::like_the_hosts(b"search a.test b.test\noptions ndots:5\n", |_| true);
        assert_eq!(resolver.settings, "options ndots:5\nsearch a.test b.test\n");
    }
}
