//! A pod's microVM: its size, its places on the host, and its boot.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jumpjack_base::{TempFolder, lock};
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_sandbox::folders::serve_containers;
use jumpjack_sandbox::kernel::{GuestKernel, Needs, Randomization};
use jumpjack_sandbox::protocol::{self, BootOptions, POD_SHARE, POD_TAG, Request, Root, Setup};
use jumpjack_sandbox::{
    Cells, Connection, Console, Jailer, Vm, VmConfig, child, initramfs, kvm, places,
};
use rustix::thread::UnshareFlags;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::guest::{Guest, Observer, PATIENCE};
use crate::host::share::Share;
use crate::host::{Footprint, cgroup, namespace, network};
use crate::log;
use crate::settings::Settings;
use crate::spec::{Demand, Spec, refusal};

/// In MiB: for the guest's kernel and init.
const GUEST_OVERHEAD: u64 = 64;
/// In MiB: for the monitor, virtiofsd, and the files that this holds open.
const HOST_OVERHEAD: u64 = 64;
/// A fiftieth of the guest's memory is for the host's tables of it.
const TABLES: u64 = 50;
const MAX_CPUS: u8 = 32;

pub struct Machine {
    id: String,
    config: VmConfig,
    /// The vCPUs and the MiB.
    size: (u8, u32),
    footprint: Footprint,
    /// A jail's user is claimed there.
    host_network: File,
    share: Arc<Mutex<Share>>,
    booted: OnceCell<Result<Booted>>,
    cells: Cells,
}

pub struct Booted {
    pub guest: Guest,
    /// The monitor's.
    pub pid: u32,
}

impl Machine {
    /// For the pod whose first container this is. From now on the calling thread is in its network.
    pub fn prepare(id: &str, bundle: &Path, spec: &Spec, settings: &Settings) -> Result<Self> {
        kvm::check()?;
        let needs = Needs {
            network: true,
            folders: true,
            pci: false,
        };
        let kernel = GuestKernel::get(settings.kernel.as_deref(), None, needs)?;
        let folder = TempFolder::under(bundle, "")?;
        let initramfs = initramfs::write(folder.path(), BootOptions::default(), &kernel.modules)?;
        let share = Share::new(folder.path().join("share"), places::crun()?)?;
        let jailer = Jailer {
            program: places::sibling(places::JAILER)?,
            first_user: settings.first_jail_user,
        };
        let cells = Cells::jails(folder, places::monitor()?, jailer);
        let cgroup = cgroup::folder(spec.cgroup(), id)?;
        let mut demand = spec.demand();
        if spec.sandbox().is_some() && !cgroup::is_in_limited_pod(&cgroup) {
            // Some of its containers have no limit, and the sum leaves those out.
            demand.memory_mib = demand
                .memory_mib
                .map(|it| it + u64::from(settings.memory.mib));
        }
        let mut config = VmConfig::new(kernel.path, initramfs, Console::Absent);
        let (cpus, memory) = size(demand, settings, cgroup::memory_limit(&cgroup))?;
        config.set_size(cpus, memory);
        config.set_randomization(Randomization::Fgkaslr);
        config.has_api = true;
        config.return_free_memory();
        config.add_share(&protocol::Share {
            tag: POD_TAG.into(),
            is_read_only: false,
            mount_point: POD_SHARE.into(),
        });
        let host_network = namespace::current("net")?;
        let network = enter_network(spec.network(), &host_network)?;
        Ok(Self {
            id: id.into(),
            config,
            size: (cpus, memory),
            footprint: Footprint::record(bundle, cgroup, network)?,
            host_network,
            share: Arc::new(share.into()),
            booted: OnceCell::new(),
            cells,
        })
    }

    /// `None` before the boot, and after one that failed.
    pub fn booted(&self) -> Option<&Booted> {
        self.booted.get()?.as_ref().ok()
    }

    /// Boots it, once. That waits for the first start, since `ctr` sets a network up after creation.
    pub async fn boot(&self, observer: impl Observer) -> Result<&Booted> {
        let booted = self.booted.get_or_init(|| self.boot_now(observer)).await;
        (booted.as_ref()).map_err(|it| it.clone().context("cannot boot the pod's microVM"))
    }

    async fn boot_now(&self, observer: impl Observer) -> Result<Booted> {
        cgroup::create(&self.footprint.cgroup)?;
        let (mut config, (cards, network)) = (self.config.clone(), network::connect()?);
        cards
            .iter()
            .for_each(|it| config.add_card(it.tap(), Some(it.mac())));
        let boot = &config.description.boot_source;
        // The jail's user gets a copy of a file that is private.
        let files = boot.initrd_path.iter().chain([&boot.kernel_image_path]);
        let _held: Vec<_> = files.map(|it| self.cells.hold(it)).collect::<Result<_>>()?;
        let make = || {
            self.cells
                .make(std::process::id().into(), &mut config, &BTreeMap::new())
        };
        let mut cell = namespace::within(&self.host_network, make)?;
        self.confine(&mut cell.command)?;
        let virtiofsd = {
            let share = lock(&self.share);
            serve_containers(&share.folder, &cell.folder().join(POD_TAG), |command| {
                self.confine(command).and_then(|()| share.show_to(command))
            })?
        };
        let id = self.id.clone();
        let mut vm = Vm::boot(cell, config, move |text| log::warn(&id, &Error::new(text)))?;
        let pid = vm.pid().expect("it has not been waited for");
        let too_slow = |_| {
            Err(Error::new(format!(
                "its init was not up after {PATIENCE:?}"
            )))
        };
        let connection = timeout(PATIENCE, self.await_init(&mut vm))
            .await
            .unwrap_or_else(too_slow)?;
        connection.send(Request::SetUp(Setup {
            root: Root::Pod(network),
            ..Setup::default()
        }));
        if !cards.is_empty()
            && let Err(error) = network::forward::start(connection.link().clone())
        {
            log::warn(
                &self.id,
                &error.context("ports cannot be forwarded to this pod"),
            );
        }
        let guest = Guest::drive(vm, virtiofsd, connection, observer);
        Ok(Booted { guest, pid })
    }

    /// A shim is the last that the host kills for memory, and its children must not inherit that.
    fn confine(&self, command: &mut Command) -> Result<()> {
        child::reset_oom_score(command);
        cgroup::place(command, &self.footprint.cgroup)
    }

    /// The layout is asked for before any container starts: until then, the monitor can be trusted.
    async fn await_init(&self, vm: &mut Vm) -> Result<Connection> {
        let (api, connection) = (vm.api(), vm.connect().await);
        let Ok(connection) = connection else {
            return Err(vm
                .end(Duration::from_secs(1))
                .await
                .error
                .unwrap_or_else(|| {
                    Error::new("it ended before its init was up")
                        .help("`jumpjack run` with the same --kernel shows the kernel's log")
                }));
        };
        vm.seal_jail()?;
        let layout = spawn_blocking(move || api.randomization())
            .await
            .map_err(Error::new)??;
        let ((cpus, memory), fingerprint) = (self.size, layout.fingerprint.unwrap_or_default());
        log::info(
            &self.id,
            &format!(
                "booted with {cpus} vCPUs and {memory} MiB; {} layout {fingerprint}",
                layout.mode
            ),
        );
        Ok(connection)
    }

    /// Ends the guest, and leaves nothing of it on the host but what goes with the shim.
    pub async fn end(&self) -> Result<()> {
        if let Some(booted) = self.booted() {
            booted.guest.end(None).await;
        }
        let footprint = self.footprint.clone();
        spawn_blocking(move || footprint.remove())
            .await
            .map_err(Error::new)?
    }

    /// On another thread, since a mount can take as long as its file system likes.
    pub async fn with_share<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Share) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let share = self.share.clone();
        spawn_blocking(move || work(&mut lock(&share)))
            .await
            .map_err(Error::new)?
    }

    /// Refuses a container's new limits if they are beyond the microVM's size.
    pub fn check_room(&self, demand: Demand) -> Result<()> {
        let (cpus, memory) = self.size;
        if demand.memory_mib > Some(memory.into())
            || demand.cpus > Some(cpus.into()) && cpus < cores()
        {
            let what =
                format!("more than the {cpus} vCPUs and {memory} MiB that its pod began with");
            return Err(refusal(what, "make the pod anew"));
        }
        Ok(())
    }
}

/// The shim's pid stands for the pod until it boots, so its main thread must be in the namespace.
fn enter_network(path: Option<&Path>, host: &File) -> Result<Option<(PathBuf, u64)>> {
    let Some(path) = path else {
        return namespace::unshare(UnshareFlags::NEWNET).map(|()| None);
    };
    let file =
        File::open(path).context(|| format!("cannot open the network namespace {path:?}"))?;
    let inode = file.metadata()?.ino();
    if inode == host.metadata()?.ino() {
        return Err(refusal(
            "the host's network (hostNetwork)",
            "give it a namespace of its own",
        ));
    }
    namespace::within(&file, network::check_unused)?;
    namespace::enter(&file).map(|()| Some((path.into(), inode)))
}

/// The most vCPUs that are of use.
fn cores() -> u8 {
    let cores = rustix::thread::sched_getaffinity(None).map_or(1, |it| it.count());
    u8::try_from(cores).unwrap_or(u8::MAX).min(MAX_CPUS)
}

/// The vCPUs and the MiB. `limit` is that of the host's cgroup, beyond which the host would kill the monitor.
fn size(demand: Demand, settings: &Settings, limit: Option<u64>) -> Result<(u8, u32)> {
    let cpus = demand
        .cpus
        .unwrap_or(demand.least_cpus.max(settings.cpus.get().into()));
    let cpus = u8::try_from(cpus).unwrap_or(u8::MAX).min(cores());
    let wanted = demand
        .memory_mib
        .map_or(settings.memory.mib.into(), |it| it + GUEST_OVERHEAD);
    let room = limit.unwrap_or(u64::MAX).saturating_sub(HOST_OVERHEAD);
    let memory = wanted.min(room - room / TABLES);
    if memory < GUEST_OVERHEAD {
        return Err(Error::new(format!(
            "a microVM needs {GUEST_OVERHEAD} MiB, and only {memory} are allowed"
        ))
        .with_kind(ErrorKind::Invalid)
        .help(format!(
            "give the RuntimeClass an overhead of {}Mi, or the pod more memory",
            GUEST_OVERHEAD + HOST_OVERHEAD
        )));
    }
    Ok((cpus, u32::try_from(memory).unwrap_or(u32::MAX)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory(limit: Option<u64>, cgroup: Option<u64>) -> Result<u32> {
        let demand = Demand {
            memory_mib: limit,
            ..Demand::default()
        };
        size(demand, &Settings::default(), cgroup).map(|it| it.1)
    }

    #[test]
    fn a_guest_holds_its_containers_and_never_outgrows_its_cgroup() {
        assert_eq!(memory(None, None), Ok(512));
        assert_eq!(memory(Some(100), Some(300)), Ok(164));
        assert_eq!(memory(Some(200), Some(200)), Ok(134));
        assert!(
            memory(Some(64), Some(64))
                .unwrap_err()
                .way_out()
                .unwrap()
                .contains("overhead of 128Mi")
        );
    }
}
