//! The part of a boot that no device has a say in: the kernel in memory, and the VM with its vCPUs.

use std::thread;
use std::time::{Duration, Instant};

use jumpjack_base::spawn_beside;
use jumpjack_error::Result;
use jumpjack_rando::{Mode, Traits};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};

use crate::arch::boot::{self, Loaded};
use crate::arch::cpu::{CpuModel, Offer, Vcpu};
use crate::arch::vm;
use crate::memory::FreshMemory;
use crate::{BootSource, MachineConfig, kvm};

/// A VM whose vCPUs have not run.
pub(super) struct NewVm {
    pub kvm: Kvm,
    pub vm: VmFd,
    pub vcpus: Vec<Vcpu>,
}

pub(super) struct Groundwork {
    pub new: NewVm,
    pub loaded: Loaded,
    pub load_time: Duration,
    pub traits: Traits,
    /// Last, so that it outlives the VM.
    pub memory: FreshMemory,
}

pub(super) fn join<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// What the guest does without on this machine.
pub(super) fn traits(config: &MachineConfig, source: &BootSource) -> Traits {
    let mut traits = source.traits();
    // A template may hide anything that Linux would use in its place.
    traits.can_do_without_pit &= config.cpu_template.leaves.is_empty();
    traits
}

impl Groundwork {
    /// Calls `meanwhile` once another core has work, and before this one loads the kernel.
    pub fn lay(
        config: &MachineConfig,
        source: &BootSource,
        mut traits: Traits,
        spare_cores: usize,
        meanwhile: impl FnOnce(),
    ) -> Result<Self> {
        let mut memory = FreshMemory::new(config)?;
        let (slots, trace) = (memory.slots(), &config.trace);
        let (loaded, load_time, created) = thread::scope(|scope| {
            let create = || trace.time("KVM set-up", || NewVm::for_boot(config, &slots, traits));
            // KVM's set-up may wait, so it hides behind the loading of the kernel.
            let creating = (spare_cores > 0).then(|| spawn_beside(scope, create).ok());
            meanwhile();
            let started = Instant::now();
            let loaded = boot::load(source, config.memory, &mut memory, 1 + spare_cores, trace);
            (
                loaded,
                started.elapsed(),
                creating.flatten().map_or_else(create, join),
            )
        });
        let (mut loaded, (new, model)) = (loaded?, created?);
        if loaded.mode > Mode::None && !model.has_rdrand() {
            let note = "the guest has no RDRAND, so its direct map, vmalloc area and modules are only weakly randomized";
            loaded.notes.push((log::Level::Warn, note.into()));
        }
        traits.can_do_without_pit &= model.replaces_pit();
        new.vcpus[0].enter_kernel(loaded.entry, loaded.protocol)?;
        Ok(Self {
            new,
            loaded,
            load_time,
            traits,
            memory,
        })
    }
}

impl NewVm {
    fn for_boot(
        config: &MachineConfig,
        slots: &[kvm_userspace_memory_region],
        traits: Traits,
    ) -> Result<(Self, CpuModel)> {
        let kvm = kvm::open()?;
        let vm = vm::create(&kvm, slots)?;
        config.cpu_template.check_capabilities(&kvm)?;
        let model = CpuModel::new(Offer::of_host(&kvm)?, config)?;
        if !(traits.can_do_without_pit && model.replaces_pit()) {
            vm::add_pit(&vm)?;
        }
        let create = |number| {
            let mut vcpu = Vcpu::new(&vm, number, model.cpuid(number)?)?;
            vcpu.power_on(&config.cpu_template).map(|()| vcpu)
        };
        let vcpus = (0..config.topology.vcpus)
            .map(create)
            .collect::<Result<_>>()?;
        Ok((Self { kvm, vm, vcpus }, model))
    }
}
