//! `--tap`: the user's TAP, checked before anything boots.

use std::fs::File;
use std::io;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::interface::{Address, Interface, TUN_DEVICE, attach_tap};

/// What the help suggests for the host's end.
const EXAMPLE_ADDRESS: &str = "172.16.0.1/24";

/// A TAP that is up, and that we are attached to.
pub struct Tap {
    pub name: String,
    pub file: File,
    pub mtu: i32,
    /// The host's own on it.
    pub address: Option<Address>,
}

/// Takes what Linux does, less `%`, which has it pick a name, and `:`, at which it cuts one.
pub fn parse_name(text: &str) -> Result<String, &'static str> {
    let is_barred = |it: char| it.is_whitespace() || it.is_control() || "/:%".contains(it);
    if !(1..libc::IFNAMSIZ).contains(&text.len()) || text.contains(is_barred) {
        return Err("an interface's name has 1 to 15 bytes, and no blank, /, : or %");
    }
    Ok(text.to_owned())
}

impl Tap {
    pub fn open(name: &str) -> Result<Self> {
        let commands = Commands::on(name);
        // First, since attaching to a name that does not exist would make a TAP that leads nowhere.
        let interface = Interface::find(name).map_err(|error| match error.raw_os_error() {
            Some(libc::ENODEV) => Error::new("there is no such interface")
                .help(format!("make it with: {}", commands.create())),
            _ => error.into(),
        })?;
        let file = (File::options().read(true).write(true).open(TUN_DEVICE))
            .context(|| format!("cannot open {TUN_DEVICE}"))
            .help("run: sudo modprobe tun && sudo chmod 666 /dev/net/tun; give a container --device /dev/net/tun")?;
        attach_tap(&file, name).map_err(|error| commands.explain(error))?;
        if !interface.is_up()? {
            return Err(
                Error::new("it is down").help(format!("bring it up with: {}", commands.raise()))
            );
        }
        Ok(Self {
            name: name.to_owned(),
            file,
            mtu: interface.mtu()?,
            address: interface.address()?,
        })
    }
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

    fn raise(&self) -> String {
        format!("sudo ip link set dev {} up", self.device)
    }

    fn create(&self) -> String {
        format!(
            "sudo ip tuntap add dev {} mode tap user {} && {} && {}",
            self.device,
            rustix::process::geteuid().as_raw(),
            self.add_address(),
            self.raise()
        )
    }

    /// Why attaching failed.
    fn explain(&self, error: io::Error) -> Error {
        let another = || Self::on("NAME").create();
        match error.raw_os_error() {
            Some(libc::EBUSY) => Error::new("another program has it open").help(format!(
                "sudo ip -details tuntap show tells which; each microVM needs its own TAP, on its own network: {}",
                another().replace(EXAMPLE_ADDRESS, "ADDRESS/24")
            )),
            Some(libc::EPERM) => Error::new("it belongs to another user or group").help(format!(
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
        let command = Commands::on("a';b").raise();
        assert_eq!(command, r"sudo ip link set dev 'a'\'';b' up");
    }
}
