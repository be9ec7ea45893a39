//! A real web server for stores.

use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command};

use crate::fixtures::unpacked;
use crate::{Stage, eventually, reserve_port};

/// An nginx that serves the stage's folder `store` on the loopback, until this is dropped.
pub struct Nginx {
    /// Where it listens.
    pub address: SocketAddr,
    child: Child,
}

impl Nginx {
    /// With `has_tls`, its certificate and key are the stage's `tls.crt` and `tls.key`.
    pub fn start(stage: &Stage, has_tls: bool) -> Self {
        let (_reserved, address) = reserve_port();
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
        let child = Command::new(unpacked("nginx", "usr/sbin/nginx"))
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
