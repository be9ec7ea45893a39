//! The state of the vCPUs, of KVM's own devices and of the legacy devices.

use std::collections::BTreeMap;
use std::time::Duration;

use kvm_bindings::{
    kvm_cpuid_entry2, kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_mp_state, kvm_pit_state2,
    kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Vm {
    /// The PIT. All zeros stand for none.
    pub timer: kvm_pit_state2,
    /// The two PICs and the I/O APIC.
    pub interrupt_controllers: [kvm_irqchip; 3],
    /// The guest's kvmclock.
    pub clock_ns: u64,
    /// The host's time of day, since 1970.
    pub saved_at: Duration,
}

impl Vm {
    pub fn has_pit(&self) -> bool {
        // KVM keeps a count of 0 as 65,536.
        self.timer.channels[0].count != 0
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Vcpu {
    pub cpuid: Vec<kvm_cpuid_entry2>,
    pub tsc_khz: Option<u32>,
    pub run_state: kvm_mp_state,
    pub general: kvm_regs,
    pub special: kvm_sregs,
    /// The XSAVE area. What is missing at its end is zeros.
    pub extended: Vec<u8>,
    pub extended_control: kvm_xcrs,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shadow_stack_pointer: Option<u64>,
    pub debug: kvm_debugregs,
    pub local_apic: Box<kvm_lapic_state>,
    pub msrs: BTreeMap<u32, u64>,
    pub events: kvm_vcpu_events,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LegacyDevices {
    pub serial: Serial,
    pub keyboard: Keyboard,
    pub power: Power,
    pub generation: Generation,
}

/// Input that the guest has yet to read is left out, since no clone was meant to have it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Serial {
    /// The divisor's two bytes, IER, IIR, LCR, MCR, MSR and the scratch register.
    pub registers: [u8; 8],
    pub is_listening: bool,
}

/// The i8042.
#[derive(Serialize, Deserialize)]
pub(crate) struct Keyboard {
    pub control: u8,
    pub output_port: u8,
    /// The command that the next data byte belongs to.
    pub awaiting: Option<u8>,
    pub buffer: Vec<u8>,
}

/// ACPI's PM1 registers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Power {
    pub enabled_events: u16,
}

/// The general-purpose event registers, which announce a new generation and changes to the PCI slots.
#[derive(Serialize, Deserialize)]
pub(crate) struct Generation {
    pub status: u8,
    pub enabled: u8,
}
