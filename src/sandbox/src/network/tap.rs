//! The host's end of a guest's network: a TAP of the user's, checked before anything boots.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use ipnet::Ipv4Net;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_netif::{Interface, TUN_DEVICE, attach_tap, check};

/// What the help suggests for the host's end.
const EXAMPLE_ADDRESS: &str = "172.16.0.1/24";

/// A TAP that is up.
pub struct Tap {
    pub name: String,
    pub mtu: i32,
    /// The host's own address on it.
    pub address: Option<Ipv4Net>,
}

/// Checks an interface's name. Linux takes a `%` as a request to pick a name, and cuts one at a `:`.
pub fn parse_name(text: &str) -> Result<String, &'static str> {
    let is_barred = |it: char| it.is_whitespace() || it.is_control() || "/:%".contains(it);
    if !(1..libc::IFNAMSIZ).contains(&text.len()) || text.contains(is_barred) {
        return Err("an interface's name has 1 to 15 bytes, and no blank, /, : or %");
    }
    Ok(text.to_owned())
}

impl Tap {
    /// With a file that is attached to it.
    pub fn open(name: &str) -> Result<(Self, File)> {
        // First, since attaching to a name that does not exist would make a TAP that leads nowhere.
        let interface = Self::find(name)?;
        let file = (File::options().read(true).write(true).open(TUN_DEVICE))
            .context(|| format!("cannot open {TUN_DEVICE}"))
            .help("run: sudo modprobe tun && sudo chmod 666 /dev/net/tun; give a container --device /dev/net/tun")?;
        attach_tap(&file, name).map_err(|error| Commands::on(name).explain(error))?;
        Ok((Self::of(name, &interface)?, file))
    }

    /// Without attaching to it, which fails while it is in use.
    pub fn look_up(name: &str) -> Result<Self> {
        Self::of(name, &Self::find(name)?)
    }

    fn find(name: &str) -> Result<Interface> {
        let commands = Commands::on(name);
        Interface::find(name).map_err(|error| match error.raw_os_error() {
            Some(libc::ENODEV) => Error::new("there is no such interface")
                .with_kind(ErrorKind::NotFound)
                .help(format!("make it with: {}", commands.create())),
            _ => error.into(),
        })
    }

    fn of(name: &str, interface: &Interface) -> Result<Self> {
        let commands = Commands::on(name);
        if i32::from(interface.flags()?) & libc::IFF_UP == 0 {
            return Err(
                Error::new("it is down").help(format!("bring it up with: {}", commands.bring_up()))
            );
        }
        Ok(Self {
            name: name.to_owned(),
            // SAFETY: the union began as zeros, and any bits make a number.
            mtu: unsafe { interface.query(libc::SIOCGIFMTU)?.ifr_ifru.ifru_mtu },
            address: address_of(interface)?,
        })
    }
}

/// Its first IPv4 address.
fn address_of(interface: &Interface) -> io::Result<Option<Ipv4Net>> {
    let read = |command| {
        // SAFETY: the union began as zeros, and any bits make an address.
        let [_, _, a, b, c, d, ..] =
            unsafe { interface.query(command)?.ifr_ifru.ifru_addr }.sa_data;
        io::Result::Ok(Ipv4Addr::from([a, b, c, d].map(i8::cast_unsigned)))
    };
    match read(libc::SIOCGIFADDR) {
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => Ok(None),
        ip => Ok(Ipv4Net::with_netmask(ip?, read(libc::SIOCGIFNETMASK)?).ok()),
    }
}

/// Lets only root, and the user and group `id`, attach to a TAP that nothing has open.
pub fn set_owner(name: &str, id: u32) -> io::Result<()> {
    let tun = File::options().read(true).write(true).open(TUN_DEVICE)?;
    attach_tap(&tun, name)?;
    for request in [libc::TUNSETOWNER, libc::TUNSETGROUP] {
        // SAFETY: these requests take a number, and no pointer.
        check(unsafe { libc::ioctl(tun.as_raw_fd(), request, libc::c_ulong::from(id)) })?;
    }
    Ok(())
}

/// The `ip` commands for one interface, ready to paste.
pub struct Commands {
    device: String,
}

impl Commands {
    pub fn on(name: &str) -> Self {
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "_-.".contains(it);
        let device = if name.chars().all(is_plain) {
            name.to_owned()
        } else {
            format!("'{}'", name.replace('\'', r"'\''"))
        };
        Self { device }
    }

    pub fn add_address(&self) -> String {
        format!("sudo ip address add {EXAMPLE_ADDRESS} dev {}", self.device)
    }

    fn bring_up(&self) -> String {
        format!("sudo ip link set dev {} up", self.device)
    }

    fn create(&self) -> String {
        format!(
            "sudo ip tuntap add dev {} mode tap user {} && {} && {}",
            self.device,
            rustix::process::geteuid().as_raw(),
            self.add_address(),
            self.bring_up()
        )
    }

    /// Why attaching failed.
    fn explain(&self, error: io::Error) -> Error {
        let another = || Self::on("NAME").create();
        match error.raw_os_error() {
            Some(libc::EBUSY) => Error::new("another program has it open").with_kind(ErrorKind::Busy).help(format!(
                "sudo ip -details tuntap show tells which; each microVM needs its own TAP, on its own network: {}",
                another().replace(EXAMPLE_ADDRESS, "ADDRESS/24")
            )),
            Some(libc::EPERM) => Error::new("it belongs to another user or group").with_kind(ErrorKind::PermissionDenied).help(format!(
                "make it anew as yours with: sudo ip link delete dev {} && {}",
                self.device,
                self.create()
            )),
            Some(libc::EINVAL) => Error::new("it is not a TAP with a single queue")
                .help(format!("make one with: {}", another())),
            _ => error.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_word_of_a_suggested_command() {
        let command = Commands::on("a';b").bring_up();
        assert_eq!(command, r"sudo ip link set dev 'a'\'';b' up");
    }
}
