//! A real web server for stores.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::{Child, Command};

use socket2::{Domain, Socket, Type};

use crate::fixtures::nginx;
use crate::{Stage, eventually};

/// An nginx that serves the stage's folder `store` on the loopback, until this is dropped.
pub struct Nginx {
    /// Where it listens.
    pub address: SocketAddr,
    child: Child,
}

impl Nginx {
    /// With `has_tls`, its certificate and key are the stage's `tls.crt` and `tls.key`.
    pub fn start(stage: &Stage, has_tls: bool) -> Self {
        // While this does not listen, nginx can bind its port too, and no other test is given that.
        let reserved = Socket::new(Domain::IPV4, Type::STREAM, None).expect("there are sockets");
        let address = (reserved.set_reuse_address(true))
            .and_then(|()| reserved.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()))
            .and_then(|()| reserved.local_addr())
            .expect("a port is free");
        let address = address.as_socket().expect("it is of IPv4");
        let tls = if has_tls {
            "ssl; ssl_certificate tls.crt; ssl_certificate_key tls.key"
        } else {
            ""
        };
        let folders = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
            .map(|it| format!("{it}_temp_path nginx.tmp;"));
        stage.write(
            "nginx.conf",
            format!(
                "daemon off; master_process off; pid nginx.pid; events {{}}
            http {{ {} access_log off; server {{ listen {address} {tls}; root store; }} }}",
                folders.concat()
            ),
        );
        let child = Command::new(nginx())
            .args(["-e", "nginx.log", "-c", "nginx.conf", "-p"])
            .arg(stage.folder())
            .spawn()
            .expect("nginx starts");
        eventually("nginx listens", || TcpStream::connect(address).ok());
        Self { address, child }
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
