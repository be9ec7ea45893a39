//! Putting a machine together, and running it to its end.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use jumpjack_error::{Context, Result};
use jumpjack_rando::{Mode, spawn_beside};

use crate::boot::{self, Platform};
use crate::devices::{Bus, VirtioDevices};
use crate::exit::Ending;
use crate::memory::FreshMemory;
use crate::{Console, Exit, MachineConfig, cpu, kvm};

/// A running microVM. Dropping it stops the guest.
pub struct Machine {
    ending: Arc<Ending>,
    bus: Arc<Bus>,
    console_input: Option<std::fs::File>,
    vcpu_threads: Vec<JoinHandle<()>>,
    device_threads: Vec<JoinHandle<()>>,
    randomization: Mode,
}

impl Machine {
    /// Loads the kernel and starts the guest.
    pub fn start(config: MachineConfig, console: Console) -> Result<Self> {
        let boot_timer = config.boot_timer.then(crate::devices::BootTimer::start);
        let virtio = VirtioDevices::new(config.drives, config.vsock)?;
        let platform = Platform {
            memory: config.memory,
            topology: config.topology,
            devices: virtio.slots(),
            root: virtio.root(),
        };
        let mut memory = FreshMemory::new(config.memory)?;
        let (slots, doorbells) = (memory.slots(), virtio.doorbells());

        // KVM's set-up mostly waits, so it hides behind the loading of the kernel.
        let (loaded, created) = thread::scope(|scope| {
            let create = || kvm::create(&slots, &doorbells, config.topology);
            let creating = spawn_beside(scope, create);
            let loaded = boot::load(config.boot, &platform, &mut memory);
            (
                loaded,
                creating.map_or_else(
                    |_| create(),
                    |thread| {
                        thread
                            .join()
                            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    },
                ),
            )
        });
        let (loaded, created) = (loaded?, created?);
        if loaded.mode > Mode::None && !created.has_rdrand {
            log::warn!(
                "this host has no RDRAND, so the guest's direct map, vmalloc area and modules are only weakly randomized"
            );
        }
        created.vcpus[0].enter_kernel(loaded.entry)?;

        let (memory, ending) = (memory.share()?, Arc::new(Ending::new()?));
        let bus = Arc::new(Bus::new(
            Arc::new(created.vm),
            &memory,
            &ending,
            console.output,
            virtio,
            boot_timer,
        )?);
        let mut machine = Self {
            ending,
            bus,
            console_input: console.input,
            vcpu_threads: Vec::new(),
            device_threads: Vec::new(),
            randomization: loaded.mode,
        };
        for device in machine.bus.virtio() {
            let (device, ending) = (device.clone(), machine.ending.clone());
            machine
                .device_threads
                .push(spawn(device.name().to_owned(), move || {
                    device.serve(&ending)
                })?);
        }
        cpu::allow_interruption()?;
        for vcpu in created.vcpus {
            let (bus, ending, memory) =
                (machine.bus.clone(), machine.ending.clone(), memory.clone());
            machine
                .vcpu_threads
                .push(spawn(format!("fc_vcpu {}", vcpu.number()), move || {
                    vcpu.run(&bus, &ending, memory)
                })?);
        }
        Ok(machine)
    }

    /// The randomization in force.
    pub fn randomization(&self) -> Mode {
        self.randomization
    }

    /// Feeds the console until the guest ends. A guest that crashes the machine, as by a triple
    /// fault, is an error.
    pub fn wait(&mut self) -> Result<Exit> {
        loop {
            if let Some(reason) = self.ending.reason() {
                return reason;
            }
            self.bus
                .serial()
                .feed(&mut self.console_input, &self.ending)?;
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.ending.stop();
        cpu::interrupt_until_finished(&self.vcpu_threads);
        for thread in self
            .vcpu_threads
            .drain(..)
            .chain(self.device_threads.drain(..))
        {
            // A thread that panicked has said so already.
            let _ = thread.join();
        }
    }
}

fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new()
        .name(name)
        .spawn(work)
        .context(|| "cannot start a thread")
        .help("raise this process's limit on threads")
}
