//! Putting a machine together, from a kernel or from a snapshot.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_base::spare_cores;
use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::Traits;

use super::drive_locks::DriveLocks;
use super::groundwork::{self, Groundwork, NewVm, join};
use super::threads::{ThreadPlan, Waiting, watch_page_server};
use super::{HeadStart, Machine, Parts};
use crate::arch::boot::{self, Platform};
use crate::arch::cpu::restore_vcpus;
use crate::arch::legacy::{BootTimer, LegacyDevices, Wiring};
use crate::arch::vm;
use crate::bus::Buses;
use crate::exit::Ending;
use crate::gate::Gate;
use crate::memory::Memory;
use crate::pci::PciBus;
use crate::snapshot::{History, map_memory, schema};
use crate::virtio::set::{Board, DeviceSet};
use crate::{BootSource, Console, MachineConfig, MemorySource, Randomization, Snapshot, kvm};

/// Starting more threads than this is worth a thread of its own.
const FEW_THREADS: usize = 2;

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
        Self::start_from(&mut HeadStart::default(), config, source, console)
    }

    /// As [`Machine::start`], with whatever `head_start` has done for the same machine and kernel.
    pub fn start_from(
        head_start: &mut HeadStart,
        config: &MachineConfig,
        source: &BootSource,
        console: Console,
    ) -> Result<Self> {
        let asked = Instant::now();
        let machine = Self::boot(head_start, config, source, console);
        config.trace.ended_first("configure", asked);
        config.trace.write_phases();
        machine
    }

    fn boot(
        head_start: &mut HeadStart,
        config: &MachineConfig,
        source: &BootSource,
        console: Console,
    ) -> Result<Self> {
        let trace = &config.trace;
        let devices = NewDevices::new(config, console, None)?;
        let drive_locks = DriveLocks::take(config)?;
        let laid = head_start.take(config, source)?;
        let traits =
            (laid.as_ref()).map_or_else(|| groundwork::traits(config, source), |it| it.traits);
        let plan = |traits: Traits| {
            ThreadPlan::new(
                config,
                &devices.virtio,
                &devices.console,
                !traits.can_do_without_pit,
            )
        };
        let (laid, waiting) = match laid {
            Some(laid) => (laid, None),
            None => {
                lay_and_spawn(config, source, traits, plan(traits)).map(|it| (it.0, Some(it.1)))?
            }
        };
        // Only now is it certain whether the host made a PIT necessary.
        let waiting = waiting.filter(|_| laid.traits == traits);
        let waiting = waiting.map_or_else(|| plan(laid.traits).spawn(), Ok)?;
        let Groundwork {
            new,
            loaded,
            load_time,
            mut memory,
            traits,
        } = laid;
        for (level, note) in &loaded.notes {
            log::log!(*level, "{note}");
        }
        let platform = Platform {
            topology: config.topology,
            devices: devices.virtio.mmio_slots(),
            has_pci: devices.virtio.has_pci,
            root: devices.virtio.root.clone(),
            traits,
        };
        let needs = trace.time("boot data", || {
            boot::describe(&platform, &loaded, &mut memory)
        })?;
        let parts = trace.time("devices", || {
            let parts = devices.connect(new, memory.share(), Arc::new(Ending::new()?))?;
            parts.legacy.explain_panics(&parts.memory, needs);
            Ok::<_, Error>(parts)
        })?;
        let threads = trace.time("launch", || waiting.start(parts))?;
        Ok(Self {
            threads,
            randomization: Randomization::of(&loaded, load_time),
            history: History::Fresh,
            mapped: None,
            drive_locks,
            vsock: config.vsock.clone(),
            unreported: None,
            refused_unplugs: Vec::new(),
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
        let waiting = ThreadPlan::new(
            config,
            &devices.virtio,
            &devices.console,
            saved.vm.has_pit(),
        )
        .spawn()?;
        let ending = Arc::new(Ending::new()?);
        let assemble = || {
            let watch = |server| watch_page_server(server, config, ending.clone());
            let (memory, mapped) = map_memory(config, memory, snapshot, watch)?;
            let kvm = kvm::open()?;
            let vm = vm::create(&kvm, &memory.slots())?;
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
            drive_locks: DriveLocks::take_free(config),
            vsock: config.vsock.clone(),
            unreported: None,
            refused_unplugs: Vec::new(),
        })
    }
}

fn lay_and_spawn(
    config: &MachineConfig,
    source: &BootSource,
    traits: Traits,
    plan: ThreadPlan,
) -> Result<(Groundwork, Waiting)> {
    // Asked before any thread starts, since our own would count as the host's load.
    let cores = spare_cores();
    if plan.len() <= FEW_THREADS || cores == 0 {
        let mut waiting = None;
        let laid = Groundwork::lay(config, source, traits, cores, || {
            waiting = Some(plan.spawn())
        })?;
        return Ok((
            laid,
            waiting.expect("groundwork that is laid has called it")?,
        ));
    }
    thread::scope(|scope| {
        let spawning = thread::Builder::new().spawn_scoped(scope, || plan.spawn());
        let laid = Groundwork::lay(config, source, traits, cores, || {});
        let waiting = spawning.context(|| "cannot start a thread").and_then(join);
        Ok((laid?, waiting?))
    })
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
            virtio: DeviceSet::new(config, saved)?,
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
        let saved_bus = self.saved.and_then(|it| it.pci.as_ref());
        let pci = self
            .virtio
            .has_pci
            .then(|| PciBus::attach(&buses, saved_bus))
            .transpose()?;
        let board = Board {
            vm: &vm,
            memory: &memory,
            mmio: &buses.mmio,
            pci: pci.as_deref(),
        };
        Ok(Parts {
            legacy: LegacyDevices::attach(&buses.ports, &wiring, self.saved.map(|it| &it.devices))?,
            virtio: self.virtio.attach(&board)?.into(),
            pci,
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
