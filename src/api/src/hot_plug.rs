//! Plugging devices into a running microVM, and unplugging them.

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::Pluggable;

use crate::bodies::{DriveBody, InterfaceBody, PmemBody};
use crate::request::Setting;
use crate::running::Running;

impl Setting {
    pub(crate) fn is_pluggable(&self) -> bool {
        matches!(self, Self::Drive(_) | Self::Interface(_) | Self::Pmem(_))
    }
}

pub(crate) fn name_of(kind: Pluggable, id: &str) -> String {
    let kind = match kind {
        Pluggable::Drive => "drive",
        Pluggable::Interface => "network interface",
        Pluggable::Pmem => "pmem",
    };
    format!("{kind} \"{id}\"")
}

/// Checked before anything is opened, since a server may end when its first client leaves.
fn check_new(exists: bool, is_root: bool) -> Result<()> {
    match (exists, is_root) {
        (true, _) => Err(Error::new("the microVM has it already")
            .help("unplug that one first, or use another id")),
        (_, true) => Err(Error::new("a root device cannot be added after the boot")
            .help("add it as an ordinary one")),
        _ => Ok(()),
    }
}

impl Running {
    /// `setting` is pluggable.
    pub(crate) fn plug(&mut self, setting: Setting) -> Result<()> {
        let (name, result) = match setting {
            Setting::Drive(body) => (
                name_of(Pluggable::Drive, &body.drive_id),
                self.plug_drive(body),
            ),
            Setting::Interface(body) => (
                name_of(Pluggable::Interface, &body.iface_id),
                self.plug_interface(body),
            ),
            Setting::Pmem(body) => (name_of(Pluggable::Pmem, &body.id), self.plug_pmem(body)),
            _ => unreachable!("it is not pluggable"),
        };
        result.context(|| format!("cannot plug in {name}"))
    }

    fn plug_drive(&mut self, mut body: DriveBody) -> Result<()> {
        check_new(
            self.description.drive(&body.drive_id).is_ok(),
            body.is_root_device,
        )?;
        if body.socket.is_some() && !self.machine.shares_memory() {
            return Err(Error::new(
                "the guest's RAM is private, so no vhost-user back end can map it",
            )
            .help(
                "give the guest a vhost-user drive before the boot, or serve this one over NBD",
            ));
        }
        let drive = body.open(None, || self.machine.spare_ring())?;
        self.machine.plug_drive(drive)?;
        self.description.drives.push(body);
        Ok(())
    }

    fn plug_interface(&mut self, body: InterfaceBody) -> Result<()> {
        check_new(self.description.interface(&body.iface_id).is_ok(), false)?;
        self.description.check_mac(&body)?;
        if body.allow_mmds_requests == Some(true) {
            return Err(
                Error::new("only an interface of the boot can reach the metadata service")
                    .help("take allow_mmds_requests out"),
            );
        }
        self.machine.plug_interface(body.open(None)?)?;
        self.description.network_interfaces.push(body);
        Ok(())
    }

    fn plug_pmem(&mut self, body: PmemBody) -> Result<()> {
        check_new(self.description.pmem(&body.id).is_ok(), body.root_device)?;
        self.machine.plug_pmem(body.open()?)?;
        self.description.pmem.push(body);
        Ok(())
    }

    pub(crate) fn unplug(&mut self, kind: Pluggable, id: &str) -> Result<()> {
        let description = &mut self.description;
        match description.root() == Some((kind, id)) {
            true => {
                Err(Error::new("it is the root device").help("only the others can be unplugged"))
            }
            false => self.machine.unplug(kind, id),
        }
        .context(|| format!("cannot unplug {}", name_of(kind, id)))?;
        match kind {
            Pluggable::Drive => description.drives.retain(|it| it.drive_id != id),
            Pluggable::Pmem => description.pmem.retain(|it| it.id != id),
            Pluggable::Interface => {
                description
                    .network_interfaces
                    .retain(|it| it.iface_id != id);
                // A snapshot must not name an interface that is gone.
                description.mmds_config.take_if(|mmds| {
                    let listed = mmds.network_interfaces.get_or_insert_default();
                    listed.retain(|it| it != id);
                    listed.is_empty()
                });
            }
        }
        Ok(())
    }
}
