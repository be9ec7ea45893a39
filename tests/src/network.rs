//! A network of a test's own, with no route out.

use std::ffi::CStr;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::Command;

use jumpjack_netif::{Interface, create_tap};
use rustix::fs::{Mode, OFlags};
use socket2::{Domain, Socket, Type};

use crate::stage::repeat_test;

/// For the host's side of a TAP.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 168, 77, 1);
/// For the guest's side.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 168, 77, 2);
/// Not the default, at which a cloud's real service may answer.
pub const MMDS_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 2);

/// Set for a test that has been started again in a user namespace.
const AGAIN_VARIABLE: &str = "JUMPJACK_TEST_USER_NAMESPACE";

/// Calls `body` in a new network namespace that has only loopback. The threads and processes that it
/// starts are there too. Without the right to make one, the whole test is started again in a user
/// namespace. Use it once in a test, inside [`crate::with_kvm`] if that is used too.
pub fn with_network(body: impl FnOnce()) {
    // This moves the calling thread alone, and each test has its own.
    if let Err(error) = unshare(libc::CLONE_NEWNET) {
        assert!(
            std::env::var_os(AGAIN_VARIABLE).is_none(),
            "cannot make a network namespace: {error}; allow user namespaces, or run as root"
        );
        return repeat_in_user_namespace();
    }
    (Interface::find("lo").and_then(|it| it.bring_up())).expect("the namespace is ours");
    body();
}

/// Makes a TAP in the namespace of [`with_network`], with `address` in a /24 on the host's side.
/// It is up, and lasts as long as the namespace.
pub fn make_tap(name: &str, address: Ipv4Addr) {
    let namespace = |of| std::fs::read_link(format!("/proc/{of}/ns/net")).expect("it is in /proc");
    assert!(
        namespace("thread-self") != namespace("self"),
        "make_tap is for the body of with_network"
    );
    let tap = create_tap(name).expect("this user may open /dev/net/tun");
    let address = format!("{address}/24").parse().expect("it is a network");
    (tap.set_address(address).and_then(|()| tap.bring_up())).expect("the namespace is ours");
}

/// A port of the loopback. While the socket lasts, a server can bind it, and no other test is given it.
pub fn reserve_port() -> (Socket, SocketAddr) {
    let reserved = Socket::new(Domain::IPV4, Type::STREAM, None).expect("there are sockets");
    let address = (reserved.set_reuse_address(true))
        .and_then(|()| reserved.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()))
        .and_then(|()| reserved.local_addr())
        .expect("a port is free");
    (reserved, address.as_socket().expect("it is of IPv4"))
}

fn unshare(kind: libc::c_int) -> io::Result<()> {
    // SAFETY: this takes no pointers, and no kind used here touches the table of descriptors.
    match unsafe { libc::unshare(kind) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A process with threads cannot enter one, so this takes a new process.
fn repeat_in_user_namespace() {
    let user = format!("0 {} 1", rustix::process::geteuid().as_raw());
    let group = format!("0 {} 1", rustix::process::getegid().as_raw());
    let write = |path: &CStr, text: &str| {
        let file = rustix::fs::open(path, OFlags::WRONLY, Mode::empty())?;
        rustix::io::write(file, text.as_bytes())
    };
    let become_root = move || {
        unshare(libc::CLONE_NEWUSER)?;
        write(c"/proc/self/setgroups", "deny")?;
        write(c"/proc/self/uid_map", &user)?;
        write(c"/proc/self/gid_map", &group)?;
        Ok(())
    };
    let mut command = Command::new(std::env::current_exe().expect("the test has a path"));
    // SAFETY: the closure makes system calls only, and allocates nothing.
    unsafe { command.pre_exec(become_root) };
    repeat_test(command.env(AGAIN_VARIABLE, "yes"));
}
