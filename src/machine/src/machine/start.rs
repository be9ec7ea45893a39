//! Putting a machine together, from a kernel or from a snapshot.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_base::spawn_beside;
use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::Mode;
use jumpjack_telemetry::trace::Trace;
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};

use super::drive_locks::DriveLocks;
use super::threads::Roster;
use super::{Machine, Parts};
use crate::boot::{self, Platform};
use crate::cpu::{CpuModel, Offer, Vcpu, restore_vcpus};
use crate::devices::{BootTimer, Bus, BusState, Doorbell, VirtioDevices};
use crate::exit::Ending;
use crate::gate::Gate;
use crate::memory::{FreshMemory, Memory};
use crate::snapshot::{History, map_memory};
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
        let boot_timer = config.boot_timer.then(BootTimer::start);
        let drive_locks = DriveLocks::take(&config.drives)?;
        let virtio = VirtioDevices::new(config)?;
        let platform = Platform {
            memory: config.memory,
            topology: config.topology,
            devices: virtio.slots(),
            root: virtio.root(),
        };
        let mut memory = FreshMemory::new(config)?;
        let (slots, doorbells) = (memory.slots(), virtio.doorbells());

        let roster = Roster::new(config, &virtio, &console);

        // KVM's set-up mostly waits, so it hides behind the loading of the kernel.
        let (loaded, load_time, created, waiting) = thread::scope(|scope| {
            let create =
                || trace.time("KVM set-up", || NewVm::for_boot(config, &slots, &doorbells));
            let creating = spawn_beside(scope, create);
            // Not on that thread, which may have set its affinity, and not on this one, which loads.
            let spawning = thread::Builder::new().spawn_scoped(scope, || roster.spawn());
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
            let devices = (virtio, boot_timer, trace.clone());
            let mut parts = new.with_devices(memory.share()?, &console, devices, None)?;
            parts
                .bus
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
        })
    }

    /// Brings a snapshot back, paused. `config` must have the vCPUs, memory and devices that the saved
    /// machine had. With `catch_up`, the guest's clock jumps by the time since the snapshot.
    pub fn restore(
        config: &MachineConfig,
        (snapshot, memory): (&Snapshot, &MemorySource),
        console: Console,
        catch_up: bool,
    ) -> Result<Self> {
        let (had, has) = (snapshot.vcpus.len(), config.topology.vcpus);
        if had != usize::from(has) {
            return Err(Error::new(format!(
                "the snapshot has {had} vCPUs, and the machine has {has}"
            )));
        }
        let boot_timer = config.boot_timer.then(BootTimer::start);
        let virtio = VirtioDevices::new(config)?;
        let waiting = Roster::new(config, &virtio, &console).spawn()?;
        let (memory, mapped) = map_memory(config, memory, snapshot)?;
        let kvm = kvm::open()?;
        let vm = kvm::create(&kvm, &memory.slots(), &virtio.doorbells())?;
        let passed = || match catch_up {
            true => snapshot.vm.age(),
            false => Duration::ZERO,
        };
        let vcpus = restore_vcpus(&vm, &snapshot.vcpus, passed)?;
        snapshot.vm.restore(&vm, passed())?;
        let parts = NewVm { kvm, vm, vcpus }.with_devices(
            memory,
            &console,
            (virtio, boot_timer, config.trace.clone()),
            Some(&snapshot.devices),
        )?;
        parts.gate.close(|| {});
        Ok(Self {
            threads: waiting.start(parts)?,
            randomization: snapshot.randomization.clone(),
            history: History::after(snapshot),
            mapped,
            drive_locks: DriveLocks::take_free(&config.drives),
        })
    }
}

impl NewVm {
    /// Also says whether the guest has RDRAND.
    fn for_boot(
        config: &MachineConfig,
        slots: &[kvm_userspace_memory_region],
        doorbells: &[Doorbell],
    ) -> Result<(Self, bool)> {
        let kvm = kvm::open()?;
        let vm = kvm::create(&kvm, slots, doorbells)?;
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

    fn with_devices(
        self,
        memory: Arc<Memory>,
        console: &Console,
        devices: (VirtioDevices, Option<BootTimer>, Trace),
        saved: Option<&BusState>,
    ) -> Result<Parts> {
        let (vm, ending) = (Arc::new(self.vm), Arc::new(Ending::new()?));
        Ok(Parts {
            bus: Bus::new((&vm, &memory), &ending, console, devices, saved)?,
            kvm: self.kvm,
            vm,
            vcpus: self.vcpus.into_iter().map(Mutex::new).collect(),
            vcpu_counters: Default::default(),
            gate: Gate::default(),
            ending,
            memory,
        })
    }
}
