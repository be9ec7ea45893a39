//! Putting a machine together, from a kernel or from a snapshot.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_base::spawn_beside;
use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::Mode;
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};

use super::drive_locks::DriveLocks;
use super::threads::{ThreadPlan, watch_page_server};
use super::{Machine, Parts};
use crate::arch::boot::{self, Platform};
use crate::arch::cpu::{CpuModel, Offer, Vcpu, restore_vcpus};
use crate::arch::legacy::{BootTimer, LegacyDevices, Wiring};
use crate::arch::vm;
use crate::bus::Buses;
use crate::exit::Ending;
use crate::gate::Gate;
use crate::kvm::IoEvent;
use crate::memory::{FreshMemory, Memory};
use crate::snapshot::{History, map_memory, schema};
use crate::virtio::set::DeviceSet;
use crate::{BootSource, Console, MachineConfig, MemorySource, Randomization, Snapshot, kvm};

fn join<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// A VM whose vCPUs have not run.
struct NewVm {
    kvm: Kvm,
    vm: VmFd,
    vcpus: Vec<Vcpu>,
}

/// Devices that are not yet connected to a VM.
struct NewDevices<'a> {
    config: &'a MachineConfig,
    console: Console,
    boot_timer: Option<BootTimer>,
    virtio: DeviceSet<'a>,
    saved: Option<&'a schema::State>,
}

impl Machine {
    /// Loads the kernel and starts the guest.
    pub fn start(config: &MachineConfig, source: &BootSource, console: Console) -> Result<Self> {
        config.trace.ended_first("configure");
        let machine = Self::boot(config, source, console);
        config.trace.write_phases();
        machine
    }

    fn boot(config: &MachineConfig, source: &BootSource, console: Console) -> Result<Self> {
        let trace = &config.trace;
        let devices = NewDevices::new(config, console, None)?;
        let drive_locks = DriveLocks::take(&config.drives)?;
        let platform = Platform {
            memory: config.memory,
            topology: config.topology,
            devices: devices.virtio.slots(),
            root: devices.virtio.root.clone(),
        };
        let mut memory = FreshMemory::new(config)?;
        let (slots, io_events) = (memory.slots(), devices.virtio.io_events());
        let plan = ThreadPlan::new(config, &devices.virtio, &devices.console);

        // KVM's set-up mostly waits, so it hides behind the loading of the kernel.
        let (loaded, load_time, created, waiting) = thread::scope(|scope| {
            let create =
                || trace.time("KVM set-up", || NewVm::for_boot(config, &slots, &io_events));
            let creating = spawn_beside(scope, create);
            // Not on that thread, which may have set its affinity, and not on this one, which loads.
            let spawning = thread::Builder::new().spawn_scoped(scope, || plan.spawn());
            let started = Instant::now();
            let loaded = boot::load(source, &platform, &mut memory, trace);
            (
                loaded,
                started.elapsed(),
                creating.map_or_else(|_| create(), join),
                (spawning.context(|| "cannot start a thread")).and_then(join),
            )
        });
        let (loaded, (new, has_rdrand), waiting) = (loaded?, created?, waiting?);
        if loaded.mode > Mode::None && !has_rdrand {
            log::warn!(
                "the guest has no RDRAND, so its direct map, vmalloc area and modules are only weakly randomized"
            );
        }
        let parts = trace.time("devices", || {
            new.vcpus[0].enter_kernel(loaded.entry, loaded.protocol)?;
            let parts = devices.connect(new, memory.share(), Arc::new(Ending::new()?))?;
            parts
                .legacy
                .explain_panics(&parts.memory, loaded.needs.clone());
            Ok::<_, Error>(parts)
        })?;
        // The guest does not wait for its fingerprint.
        let threads = trace.time("launch", || waiting.start(parts))?;
        Ok(Self {
            threads,
            randomization: Randomization::of(&loaded, load_time),
            history: History::Fresh,
            mapped: None,
            drive_locks,
            vsock: config.vsock.clone(),
        })
    }

    /// Brings a snapshot back, paused. `config` must have the vCPUs, memory and devices that the saved
    /// machine had. With `catch_up`, the guest's clock jumps by the time since the snapshot.
    pub fn restore(
        config: &MachineConfig,
        snapshot: &Snapshot,
        memory: &MemorySource,
        console: Console,
        catch_up: bool,
    ) -> Result<Self> {
        let saved = &snapshot.state;
        let (had, has) = (saved.vcpus.len(), config.topology.vcpus);
        if had != usize::from(has) {
            return Err(Error::new(format!(
                "the snapshot has {had} vCPUs, and the machine has {has}"
            )));
        }
        let devices = NewDevices::new(config, console, Some(saved))?;
        let waiting = ThreadPlan::new(config, &devices.virtio, &devices.console).spawn()?;
        let ending = Arc::new(Ending::new()?);
        let assemble = || {
            let watch = |server| watch_page_server(server, config, ending.clone());
            let (memory, mapped) = map_memory(config, memory, snapshot, watch)?;
            let kvm = kvm::open()?;
            let vm = vm::create(&kvm, &memory.slots(), &devices.virtio.io_events())?;
            let passed = || match catch_up {
                true => vm::age(&saved.vm),
                false => Duration::ZERO,
            };
            let vcpus = restore_vcpus(&vm, &saved.vcpus, passed)?;
            vm::restore(&vm, &saved.vm, passed())?;
            let parts = devices.connect(NewVm { kvm, vm, vcpus }, memory, ending.clone())?;
            parts.gate.close(Duration::ZERO, || {});
            Ok::<_, Error>((waiting.start(parts)?, mapped))
        };
        let (threads, mapped) = assemble().inspect_err(|_| ending.stop())?;
        Ok(Self {
            threads,
            randomization: snapshot.randomization(),
            history: History::after(snapshot),
            mapped,
            drive_locks: DriveLocks::take_free(&config.drives),
            vsock: config.vsock.clone(),
        })
    }
}

impl NewVm {
    /// Also says whether the guest has RDRAND.
    fn for_boot(
        config: &MachineConfig,
        slots: &[kvm_userspace_memory_region],
        io_events: &[IoEvent],
    ) -> Result<(Self, bool)> {
        let kvm = kvm::open()?;
        let vm = vm::create(&kvm, slots, io_events)?;
        config.cpu_template.check_capabilities(&kvm)?;
        let model = CpuModel::new(Offer::of_host(&kvm)?, config)?;
        let create = |number| {
            let mut vcpu = Vcpu::new(&vm, number, model.cpuid(number)?)?;
            vcpu.power_on(&config.cpu_template).map(|()| vcpu)
        };
        let vcpus = (0..config.topology.vcpus)
            .map(create)
            .collect::<Result<_>>()?;
        Ok((Self { kvm, vm, vcpus }, model.has_rdrand()))
    }
}

impl<'a> NewDevices<'a> {
    fn new(
        config: &'a MachineConfig,
        console: Console,
        saved: Option<&'a schema::State>,
    ) -> Result<Self> {
        Ok(Self {
            config,
            console,
            boot_timer: config.boot_timer.then(BootTimer::start),
            virtio: DeviceSet::new(config, saved.map(|state| &state.virtio[..]))?,
            saved,
        })
    }

    fn connect(self, new: NewVm, memory: Arc<Memory>, ending: Arc<Ending>) -> Result<Parts> {
        let (vm, buses) = (Arc::new(new.vm), Buses::default());
        let wiring = Wiring {
            vm: &vm,
            memory: &memory,
            ending: &ending,
            console: &self.console,
            trace: &self.config.trace,
        };
        (self.boot_timer).map_or(Ok(()), |timer| timer.attach(&buses.mmio))?;
        Ok(Parts {
            legacy: LegacyDevices::attach(&buses.ports, &wiring, self.saved.map(|it| &it.devices))?,
            virtio: self.virtio.attach(&buses.mmio, &vm, &memory)?,
            buses,
            kvm: new.kvm,
            vm,
            vcpus: new.vcpus.into_iter().map(Mutex::new).collect(),
            vcpu_counters: Default::default(),
            gate: Gate::default(),
            ending,
            memory,
        })
    }
}
