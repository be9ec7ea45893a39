//! A microVM before its boot. A setting that is refused changes nothing.

use std::path::Path;
use std::sync::{Arc, Mutex};

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::{
    Balloon, BootSource, Console, HeadStart, IoRing, Machine, MachineConfig, MemorySource,
    Pluggable, SharedFolder, Snapshot, Vsock,
};
use jumpjack_mmds::{Service, Store};
use jumpjack_rando::Mode;
use serde::Deserialize;

use crate::MonitorOptions;
use crate::bodies::*;
use crate::description::Description;
use crate::hot_plug::name_of;
use crate::request::Setting;
use crate::running::Running;

/// The files that `description` names are open in `machine` and `boot`.
pub(crate) struct Setup {
    pub description: Description,
    machine: MachineConfig,
    boot: Option<BootSource>,
    least_randomization: Mode,
    /// Whether any setting has been taken, which rules a snapshot out.
    is_configured: bool,
    /// Whether the size of the memory has been given, and so is unlikely to change.
    is_sized: bool,
    head_start: HeadStart,
}

impl Setup {
    pub fn new(options: &MonitorOptions) -> Self {
        let mut machine = MachineConfig::default();
        machine.boot_timer = options.boot_timer;
        (machine.pci, machine.allows_hot_plug) = (options.pci, options.has_api);
        machine.trace = options.trace.clone();
        (machine.confine, machine.on_stuck) = (options.confine.clone(), options.on_stuck);
        Self {
            description: Description::default(),
            machine,
            boot: None,
            least_randomization: options.least_randomization,
            is_configured: false,
            is_sized: false,
            head_start: HeadStart::default(),
        }
    }

    pub fn apply(&mut self, setting: Setting) -> Result<()> {
        match setting {
            Setting::BootSource(mut body) => {
                self.boot.insert(body.open()?).least_randomization = self.least_randomization;
                self.description.boot_source = body;
            }
            Setting::Machine(body) => {
                self.change_machine(body.whole(self.description.machine_config)?, &body)?
            }
            Setting::MachinePatch(body) => {
                self.change_machine(body.over(self.description.machine_config)?, &body)?
            }
            Setting::Cpu(body) => {
                self.machine.cpu_template = body.check()?;
                self.description.machine_config.cpu_template = CpuTemplateName::None;
            }
            Setting::Drive(body) => {
                let name = name_of(Pluggable::Drive, &body.drive_id);
                self.put_drive(body).context(|| name)?;
            }
            Setting::Interface(body) => {
                let name = name_of(Pluggable::Interface, &body.iface_id);
                self.put_interface(body).context(|| name)?;
            }
            Setting::Pmem(body) => {
                let name = name_of(Pluggable::Pmem, &body.id);
                self.put_pmem(body).context(|| name)?;
            }
            Setting::SharedFolder(body) => {
                let name = format!("shared folder \"{}\"", body.id);
                self.put_shared_folder(body).context(|| name)?;
            }
            Setting::MemoryHotplug(body) => {
                self.machine.memory_hotplug = Some(body.check()?);
                self.description.memory_hotplug = Some(body);
            }
            Setting::Mmds(body) => self.set_mmds(body)?,
            Setting::Vsock(body) => self.set_vsock(body)?,
            Setting::Entropy(body) => {
                (self.machine.entropy, self.description.entropy) = (Some(body.device()), Some(body))
            }
            Setting::Balloon(body) => {
                Balloon::check(
                    body.amount_mib,
                    self.machine.memory,
                    self.machine.huge_pages,
                )?;
                self.machine.balloon = Some(body.device());
                self.description.balloon = Some(body);
            }
        }
        self.is_configured = true;
        Ok(())
    }

    /// Has the kernel loaded and the VM made in the background, once enough is known for that.
    #[inline(never)]
    pub fn work_ahead(&mut self) {
        if let Some(boot) = self.boot.as_ref().filter(|_| self.is_sized) {
            self.head_start.update(&self.machine, boot);
        }
    }

    pub fn sockets(&self) -> (Option<&Path>, Vec<&Path>) {
        let vsock = self.description.vsock.as_ref().map(|it| &*it.uds_path);
        let drives = self.machine.drives.iter();
        (
            vsock,
            drives.filter_map(|drive| drive.storage.socket()).collect(),
        )
    }

    fn change_machine(
        &mut self,
        settings: MachineSettings,
        body: &MachineConfigBody,
    ) -> Result<()> {
        self.set_machine(settings)?;
        if let Some(template) = body.template() {
            self.machine.cpu_template = template;
        }
        Ok(())
    }

    fn set_machine(&mut self, settings: MachineSettings) -> Result<()> {
        settings.apply(&mut self.machine)?;
        (self.description.machine_config, self.is_sized) = (settings, true);
        Ok(())
    }

    /// Fails if another device is the root.
    fn check_root(&self, kind: Pluggable, id: &str) -> Result<()> {
        match self.description.root().filter(|&root| root != (kind, id)) {
            Some((_, root)) => Err(Error::new(format!(
                "both \"{root}\" and \"{id}\" are the root drive"
            ))
            .help("set is_root_device on one drive only, or root_device on one pmem device")),
            None => Ok(()),
        }
    }

    fn put_pmem(&mut self, body: PmemBody) -> Result<()> {
        if body.root_device {
            self.check_root(Pluggable::Pmem, &body.id)?;
        }
        let place = self.description.pmem.iter().position(|it| it.id == body.id);
        put(&mut self.machine.pmem, place, body.open()?);
        put(&mut self.description.pmem, place, body);
        Ok(())
    }

    fn put_shared_folder(&mut self, body: SharedFolderBody) -> Result<()> {
        let bodies = &mut self.description.shared_folders;
        // virtiofsd takes only one connection, and ends when that is closed.
        if !bodies.contains(&body) {
            let place = bodies.iter().position(|it| it.id == body.id);
            let folder = SharedFolder::connect(&body.id, &body.socket)?;
            put(&mut self.machine.shared_folders, place, folder);
            put(bodies, place, body);
        }
        Ok(())
    }

    fn put_drive(&mut self, mut body: DriveBody) -> Result<()> {
        if body.is_root_device {
            self.check_root(Pluggable::Drive, &body.drive_id)?;
        }
        let bodies = &mut self.description.drives;
        let place = bodies
            .iter()
            .position(|other| other.drive_id == body.drive_id);
        // A server may take only one connection, and end when that is closed.
        let same_export = (place.filter(|&place| bodies[place].has_same_export(&body)))
            .map(|place| self.machine.drives[place].storage.clone());
        let drive = body.open(same_export, IoRing::new)?;
        put(bodies, place, body);
        put(&mut self.machine.drives, place, drive);
        bodies.sort_by_key(|drive| !drive.is_root_device);
        self.machine
            .drives
            .sort_by_key(|drive| drive.root.is_none());
        Ok(())
    }

    fn put_interface(&mut self, body: InterfaceBody) -> Result<()> {
        self.description.check_mac(&body)?;
        let (bodies, interfaces) = (
            &mut self.description.network_interfaces,
            &mut self.machine.interfaces,
        );
        let place = bodies
            .iter()
            .position(|other| other.iface_id == body.iface_id);
        // A TAP cannot be opened twice, and closing it first could lose it.
        let same_link = place.filter(|&place| bodies[place].host_dev_name == body.host_dev_name);
        let interface = body.open(same_link.map(|place| interfaces[place].link.clone()))?;
        if let Some(is_allowed) = body.allow_mmds_requests {
            let mut mmds = self.description.mmds_config.take().unwrap_or_default();
            let ids = mmds.network_interfaces.get_or_insert_default();
            ids.retain(|id| *id != body.iface_id);
            ids.extend(is_allowed.then(|| body.iface_id.clone()));
            self.description.mmds_config = (!ids.is_empty()).then_some(mmds);
        }
        put(interfaces, place, interface);
        put(bodies, place, body);
        Ok(())
    }

    fn set_mmds(&mut self, mut body: MmdsConfigBody) -> Result<()> {
        let marked = self
            .description
            .network_interfaces
            .iter()
            .filter(|interface| interface.allow_mmds_requests == Some(true));
        body.network_interfaces
            .get_or_insert_with(|| marked.map(|interface| interface.iface_id.clone()).collect());
        if body.interfaces().is_empty() {
            return Err(Error::new("the metadata service has no network_interfaces")
                .help("list the id of each interface that reaches it"));
        }
        body.interfaces()
            .iter()
            .try_for_each(|id| self.description.interface(id).map(drop))?;
        body.settings()?;
        self.description.mmds_config = Some(body);
        Ok(())
    }

    fn set_vsock(&mut self, body: VsockBody) -> Result<()> {
        let is_same_socket = self
            .description
            .vsock
            .as_ref()
            .is_some_and(|old| old.uds_path == body.uds_path);
        self.machine.vsock = Some(
            match self.machine.vsock.as_ref().filter(|_| is_same_socket) {
                Some(old) => old.with_guest_cid(body.guest_cid)?,
                None => Vsock::new(body.guest_cid, &body.uds_path)?,
            },
        );
        self.description.vsock = Some(body);
        Ok(())
    }

    /// If it fails, the settings stand and it can be tried again.
    pub fn boot(&mut self, console: Console, store: &Arc<Mutex<Store>>) -> Result<Running> {
        let mmds = self.connect_mmds(store)?;
        let no_kernel =
            || Error::new("the microVM has no kernel").help("give it one with PUT /boot-source");
        let machine = Machine::start_from(
            &mut self.head_start,
            &self.machine,
            self.boot.as_ref().ok_or_else(no_kernel)?,
            console,
        )?;
        log::info!("kernel randomization: {}", machine.randomization().mode);
        Ok(Running::new(
            machine,
            std::mem::take(&mut self.description),
            mmds,
            false,
        ))
    }

    pub fn check_unconfigured(&self) -> Result<()> {
        if self.is_configured {
            return Err(Error::new("a snapshot cannot be loaded once the microVM has been configured")
                .help("load it in a new monitor, after no more than the logger, metrics, serial and metadata"));
        }
        Ok(())
    }

    pub fn restore(
        &mut self,
        body: &LoadSnapshotBody,
        memory: &MemorySource,
        console: Console,
        store: &Arc<Mutex<Store>>,
    ) -> Result<Running> {
        let snapshot = Snapshot::read(&body.snapshot_path)?.matching(memory);
        let mut saved = Description::deserialize(snapshot.setup())
            .map_err(Error::new)
            .context(|| "the state file's settings are damaged")?;
        let (mode, demanded) = (snapshot.randomization().mode, self.least_randomization);
        if mode < demanded {
            let cause = format!("at least {demanded} is demanded, but its guest has {mode}");
            return Err(Error::new(cause).help("take it again under the same --randomization"));
        }
        body.change(&mut saved)?;
        self.set_machine(saved.machine_config)?;
        self.description.boot_source = saved.boot_source;
        let devices = (saved.drives.into_iter().map(Setting::Drive))
            .chain(saved.network_interfaces.into_iter().map(Setting::Interface))
            .chain(saved.mmds_config.map(Setting::Mmds))
            .chain(saved.vsock.map(Setting::Vsock))
            .chain(saved.entropy.map(Setting::Entropy))
            .chain(saved.balloon.map(Setting::Balloon))
            .chain(saved.pmem.into_iter().map(Setting::Pmem))
            .chain(saved.memory_hotplug.map(Setting::MemoryHotplug));
        for device in devices {
            self.apply(device)?;
        }
        let mmds = self.connect_mmds(store)?;
        let mut machine = Machine::restore(
            &self.machine,
            &snapshot,
            memory,
            console,
            body.clock_realtime,
        )?;
        let level = match mode {
            Mode::None if self.description.boot_source.is_auto() => log::Level::Error,
            _ => log::Level::Warn,
        };
        log::log!(
            level,
            "kernel randomization: {mode}, from the snapshot; this guest shares its kernel layout with its parent and every other clone"
        );
        if body.resume_vm {
            machine.resume()?;
        }
        Ok(Running::new(
            machine,
            std::mem::take(&mut self.description),
            mmds,
            true,
        ))
    }

    fn connect_mmds(&mut self, store: &Arc<Mutex<Store>>) -> Result<Option<Arc<Service>>> {
        let config = &mut self.description.mmds_config;
        let settings = config.as_mut().map(MmdsConfigBody::settings).transpose()?;
        let service = settings
            .map(|settings| Service::new(settings, store.clone()).map(Arc::new))
            .transpose()?;
        for interface in &mut self.machine.interfaces {
            let is_listed = config
                .as_ref()
                .is_some_and(|config| config.interfaces().contains(&interface.id));
            interface.mmds = service.clone().filter(|_| is_listed);
        }
        Ok(service)
    }
}

/// Replaces the entry at `place`, or adds one.
fn put<T>(list: &mut Vec<T>, place: Option<usize>, entry: T) {
    match place {
        Some(place) => list[place] = entry,
        None => list.push(entry),
    }
}
