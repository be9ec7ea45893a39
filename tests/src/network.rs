//! A network of a test's own, with no route out.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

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
    bring_up("lo");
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
    let tun = File::options().read(true).write(true).open("/dev/net/tun");
    let tun = tun.expect("this user may open /dev/net/tun");
    let mut request = request_for(name);
    request.ifr_ifru.ifru_flags = flags(libc::IFF_TAP | libc::IFF_NO_PI);
    control(&tun, libc::TUNSETIFF, request);
    // SAFETY: this request takes a number, and no pointer.
    let status = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1) };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());

    let mask = Ipv4Addr::new(255, 255, 255, 0);
    for (code, address) in [(libc::SIOCSIFADDR, address), (libc::SIOCSIFNETMASK, mask)] {
        let mut data = [0; 14];
        // After the port.
        data[2..6].copy_from_slice(&address.octets().map(u8::cast_signed));
        request.ifr_ifru.ifru_addr = libc::sockaddr {
            sa_family: libc::AF_INET.try_into().expect("it is small"),
            sa_data: data,
        };
        control(&any_socket(), code, request);
    }
    bring_up(name);
}

fn bring_up(name: &str) {
    let mut request = request_for(name);
    request.ifr_ifru.ifru_flags = flags(libc::IFF_UP);
    control(&any_socket(), libc::SIOCSIFFLAGS, request);
}

fn any_socket() -> Socket {
    Socket::new(Domain::IPV4, Type::DGRAM, None).expect("a socket")
}

fn flags(bits: libc::c_int) -> libc::c_short {
    bits.try_into().expect("interface flags have 16 bits")
}

fn request_for(name: &str) -> libc::ifreq {
    assert!(name.len() < libc::IFNAMSIZ, "{name} is too long");
    // SAFETY: it holds numbers and raw pointers only, for which zero is a value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *place = byte.cast_signed();
    }
    request
}

fn control(file: &impl AsRawFd, code: libc::Ioctl, mut request: libc::ifreq) {
    // SAFETY: every code used here takes one `ifreq`, and follows no pointer in it.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), code, &raw mut request) };
    assert_eq!(status, 0, "{code:#x}: {}", io::Error::last_os_error());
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
