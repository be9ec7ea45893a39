//! Runs a microVM with the `fctools` crate, a step at a time, for `tests/tests/clients`.
//!
//!     fctools-client FOLDER BOOT_ARGS MMDS_ADDRESS
//!
//! It reads steps from the socket `FOLDER/steps`, one a line, and answers each with a line.
#![forbid(unsafe_code)]

use std::io::{BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use fctools::process_spawner::DirectProcessSpawner;
use fctools::runtime::tokio::TokioRuntime;
use fctools::vm::api::VmApi;
use fctools::vm::configuration::{InitMethod, VmConfiguration, VmConfigurationData};
use fctools::vm::models::{
    BootSource, CreateSnapshot, Drive, EntropyDevice, LoggerSystem, MachineConfiguration,
    MetricsSystem, MmdsConfiguration, MmdsVersion, NetworkInterface, SnapshotType, VsockDevice,
};
use fctools::vm::shutdown::{VmShutdownAction, VmShutdownMethod};
use fctools::vm::snapshot::{PrepareVmFromSnapshotOptions, VmSnapshot};
use fctools::vmm::arguments::{VmmApiSocket, VmmArguments};
use fctools::vmm::executor::unrestricted::UnrestrictedVmmExecutor;
use fctools::vmm::installation::VmmInstallation;
use fctools::vmm::ownership::VmmOwnershipModel;
use fctools::vmm::resource::system::ResourceSystem;
use fctools::vmm::resource::{CreatedResourceType, MovedResourceType, ResourceType};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Vm = fctools::vm::Vm<UnrestrictedVmmExecutor, DirectProcessSpawner, TokioRuntime>;
type Resources = ResourceSystem<DirectProcessSpawner, TokioRuntime>;

const PATIENCE: Duration = Duration::from_secs(600);
const OWNERSHIP: VmmOwnershipModel = VmmOwnershipModel::Shared;

struct Client {
    folder: PathBuf,
    boot_args: String,
    mmds: Ipv4Addr,
    vm: Option<Vm>,
    snapshot: Option<VmSnapshot>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [folder, boot_args, mmds] = Vec::from_iter(std::env::args().skip(1))
        .try_into()
        .map_err(|_| "usage: fctools-client FOLDER BOOT_ARGS MMDS_ADDRESS")?;
    let mut client = Client {
        folder: folder.into(),
        boot_args,
        mmds: mmds.parse()?,
        vm: None,
        snapshot: None,
    };
    let steps = UnixStream::connect(client.folder.join("steps"))?;
    for line in BufReader::new(&steps).lines() {
        let line = line?;
        let (step, argument) = line.split_once(' ').unwrap_or((&line, ""));
        writeln!(&steps, "{}", client.take(step, argument).await?)?;
    }
    Ok(())
}

impl Client {
    async fn take(&mut self, step: &str, argument: &str) -> Result<&'static str> {
        match step {
            "boot" => self.boot().await?,
            "restore" => self.restore().await?,
            "metadata" => {
                let data = serde_json::from_str(argument)?;
                self.vm()?.create_mmds_untyped(&data).await?;
            }
            "state" => {
                let is_paused = self.vm()?.get_info().await?.is_paused;
                return Ok(if is_paused { "Paused" } else { "Running" });
            }
            "pause" => self.vm()?.pause().await?,
            "resume" => self.vm()?.resume().await?,
            "snapshot" => self.take_snapshot().await?,
            "stop" => {
                self.end(VmShutdownMethod::Kill).await?;
                // A killed monitor leaves its socket behind.
                std::fs::remove_file(self.folder.join("vsock"))?;
            }
            "shutdown" => {
                let status = self.end(VmShutdownMethod::CtrlAltDel).await?;
                if !status.success() {
                    return Err(format!("the monitor ended with {status}").into());
                }
            }
            _ => return Err(format!("unknown step {step}").into()),
        }
        Ok("")
    }

    fn vm(&mut self) -> Result<&mut Vm> {
        Ok(self.vm.as_mut().ok_or("nothing has been booted")?)
    }

    fn executor(&self) -> UnrestrictedVmmExecutor {
        let socket = VmmApiSocket::Enabled(self.folder.join("api"));
        UnrestrictedVmmExecutor::new(VmmArguments::new(socket)).disable_pipes()
    }

    async fn boot(&mut self) -> Result<()> {
        let mut resources = Resources::new(DirectProcessSpawner, TokioRuntime, OWNERSHIP);
        let configuration = VmConfiguration::New {
            init_method: InitMethod::ViaApiCalls,
            data: self.new_guest(&mut resources)?,
        };
        let installation = VmmInstallation::new("firecracker", "jailer", "snapshot-editor");
        let vm = Vm::prepare(self.executor(), resources, installation, configuration).await?;
        Ok(self.vm.insert(vm).start(PATIENCE).await?)
    }

    fn new_guest(&self, resources: &mut Resources) -> Result<VmConfigurationData> {
        let mut given = |name| {
            let kind = ResourceType::Moved(MovedResourceType::HardLinked);
            resources.create_resource(name, kind)
        };
        let (kernel, initrd, disk) = (given("kernel")?, given("initrd")?, given("disk")?);
        let mut made = |name, kind| resources.create_resource(self.folder.join(name), kind);
        let file = ResourceType::Created(CreatedResourceType::File);
        Ok(VmConfigurationData {
            boot_source: BootSource {
                kernel_image: kernel,
                boot_args: Some(self.boot_args.clone()),
                initrd: Some(initrd),
            },
            machine_configuration: MachineConfiguration {
                vcpu_count: 2,
                mem_size_mib: 128,
                smt: None,
                track_dirty_pages: None,
                huge_pages: None,
            },
            drives: vec![Drive {
                drive_id: "disk".into(),
                is_root_device: false,
                block: Some(disk),
                cache_type: None,
                partuuid: None,
                is_read_only: None,
                rate_limiter: None,
                io_engine: None,
                socket: None,
            }],
            network_interfaces: vec![NetworkInterface {
                iface_id: "eth0".into(),
                host_dev_name: "tap0".into(),
                guest_mac: None,
                rx_rate_limiter: None,
                tx_rate_limiter: None,
            }],
            mmds_configuration: Some(MmdsConfiguration {
                version: MmdsVersion::V1,
                network_interfaces: vec!["eth0".into()],
                ipv4_address: Some(self.mmds),
                imds_compat: None,
            }),
            vsock_device: Some(VsockDevice {
                guest_cid: 3,
                uds: made("vsock", ResourceType::Produced)?,
            }),
            logger_system: Some(LoggerSystem {
                logs: Some(made("log", file)?),
                level: None,
                show_level: None,
                show_log_origin: None,
                module: None,
            }),
            metrics_system: Some(MetricsSystem {
                metrics: made("metrics", file)?,
            }),
            entropy_device: Some(EntropyDevice { rate_limiter: None }),
            balloon_device: None,
            cpu_template: None,
            memory_hotplug_configuration: None,
            pmem_devices: Vec::new(),
        })
    }

    async fn take_snapshot(&mut self) -> Result<()> {
        let [state, memory] = ["state", "memory"].map(|name| self.folder.join(name));
        let resources = self.vm()?.get_resource_system_mut();
        let request = CreateSnapshot {
            snapshot_type: Some(SnapshotType::Full),
            snapshot: resources.create_resource(state, ResourceType::Produced)?,
            mem_file: resources.create_resource(memory, ResourceType::Produced)?,
        };
        self.snapshot = Some(self.vm()?.create_snapshot(request).await?);
        Ok(())
    }

    async fn restore(&mut self) -> Result<()> {
        let options = PrepareVmFromSnapshotOptions {
            executor: self.executor(),
            process_spawner: DirectProcessSpawner,
            runtime: TokioRuntime,
            moved_resource_type: MovedResourceType::HardLinked,
            ownership_model: OWNERSHIP,
            track_dirty_pages: None,
            // The crate takes a restored guest to be running.
            resume_vm: Some(true),
            network_overrides: Vec::new(),
        };
        let snapshot = self.snapshot.take().ok_or("there is no snapshot")?;
        let vm = snapshot.prepare_vm(self.vm()?, options).await?;
        Ok(self.vm.insert(vm).start(PATIENCE).await?)
    }

    async fn end(&mut self, method: VmShutdownMethod) -> Result<std::process::ExitStatus> {
        let action = VmShutdownAction {
            method,
            timeout: Some(PATIENCE),
            graceful: true,
        };
        Ok(self.vm()?.shutdown([action]).await?.exit_status)
    }
}
