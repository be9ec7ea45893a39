//! What Kata Containers' Go runtime and flintlock do to their monitor, in their order.
//!
//! Neither program runs here. An initrd stands in for each one's guest image.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::process::Command;

use jumpjack_tests::{
    Api, GUEST_ADDRESS, Guest, HOST_ADDRESS, MMDS_ADDRESS, Running, Shell, Stage, eventually,
    kernel, make_tap, output_of, programs, status_field, with_emulated_host, with_kvm,
    with_network,
};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

const MAC: &str = "02:42:ac:11:00:02";
/// The only way in which either platform can ask for randomization.
const DEMAND: &str = "jumpjack.randomization=fgkaslr";

const SANDBOX_ID: &str = "0123456789abcdef0123456789abcdef";

fn furnish(stage: &Stage) {
    stage.link("kernel", kernel("microvm"));
    stage.link("probe", env!("CARGO_BIN_EXE_probe"));
}

fn shell(script: &str) -> String {
    output_of(Command::new("sh").args(["-ec", script]))
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

/// Both platforms read a line of metrics as groups of counters.
#[track_caller]
fn assert_metrics(line: &str) {
    let metrics: Value = serde_json::from_str(line).unwrap();
    for group in ["block", "net", "vcpu", "vmm"] {
        let counters = metrics[group].as_object();
        assert!(counters.is_some_and(|it| !it.is_empty()), "{group}: {line}");
    }
}

/// Kata's folder for one pod, which it fills with bind mounts before the jailer runs.
struct Pod {
    folder: String,
    root: String,
}

impl Pod {
    fn new() -> Self {
        let folder = format!("/run/vc/firecracker/{SANDBOX_ID}");
        let root = format!("{folder}/root");
        // The jail's root is a shared mount, so that later mounts reach the monitor's namespace.
        shell(&format!(
            "mkdir /run/vc; mount -t tmpfs -o nosuid,nodev,noexec none /run/vc; mkdir -p {root}/run
             mount --bind {root} {root}; mount --make-shared {root}
             mount -o remount,nosuid,relatime,dev,exec {root}"
        ));
        Self { folder, root }
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.root)
    }

    /// Mounts `source` in the jail, and gives its path there.
    fn mount(&self, source: &str, name: &str) -> String {
        let target = self.path(name);
        shell(&format!(
            "touch {target}; mount --bind {source} {target}; mount --make-slave {target}"
        ));
        format!("/{name}")
    }

    /// Kata's FIFOs have no permissions at all.
    fn fifo(&self, name: &str) -> (String, BufReader<File>) {
        let path = format!("{}/{name}", self.folder);
        shell(&format!("mkfifo -m 0 {path}"));
        let mut options = File::options();
        let reader = options.read(true).custom_flags(libc::O_NONBLOCK);
        let reader = BufReader::new(reader.open(&path).unwrap());
        (self.mount(&path, name), reader)
    }

    /// A read-only image that is not the root device, and eight empty placeholders.
    fn drives(&self, image: &str) -> Vec<Value> {
        let drive = |id: &str, path: String, is_read_only: bool| json!({"drive_id": id, "path_on_host": path, "is_read_only": is_read_only, "is_root_device": false});
        let placeholders = (0..8).map(|index| {
            let id = format!("drive_{index}");
            File::create(self.path(&id)).unwrap();
            drive(&id, format!("/{id}"), false)
        });
        let image = drive("rootfs", self.mount(image, "rootfs"), true);
        [image].into_iter().chain(placeholders).collect()
    }
}

/// Puts the monitor at `/run/firecracker`, and the guest's files beside it.
fn install_for_kata(stage: &Stage) {
    drop(Guest::new(stage, "kernel").script_with("/probe shell", &["probe"]));
    fs::copy(&programs().monitor, "/run/firecracker").unwrap();
    for name in ["kernel", "initrd"] {
        fs::copy(stage.path(name), format!("/run/{name}")).unwrap();
    }
    shell(&format!(
        "echo agent >/run/image; echo container >/run/volume; truncate -s 1M /run/image /run/volume
         ip netns add pod; ip -n pod tuntap add tap0_kata mode tap
         ip -n pod address add {HOST_ADDRESS}/24 dev tap0_kata; ip -n pod link set tap0_kata up"
    ));
}

/// Kata reads the first line's second word as a version, and wants 0.21.1 or later.
fn check_version_as_kata() {
    let banner = shell("/run/firecracker --version");
    let word = banner.lines().next().unwrap().split(' ').nth(1).unwrap();
    let numbers = word.strip_prefix('v').unwrap().split('.');
    let version: Vec<u32> = numbers.map(|it| it.parse().unwrap()).collect();
    assert!(version.len() == 3 && version >= vec![0, 21, 1], "{banner}");
}

fn is_locked(path: &str) -> bool {
    let file = fs::metadata(path).unwrap();
    let (major, minor) = (libc::major(file.dev()), libc::minor(file.dev()));
    let locks = fs::read_to_string("/proc/locks").unwrap();
    locks.contains(&format!(" {major:02x}:{minor:02x}:{} ", file.ino()))
}

/// Has Kata's `PATCH` put a container's volume in the first placeholder, and take it out again.
fn swap_volume(pod: &Pod, api: &Api, guest: &Shell) {
    let patch = |sectors: &str| {
        let body = json!({"drive_id": "drive_0", "path_on_host": "/drive_0"});
        api.patch("/drives/drive_0", body).done();
        eventually("the guest sees the new size", || {
            (guest.run("cat /sys/block/vdb/size") == sectors).then_some(())
        });
    };
    pod.mount("/run/volume", "drive_0");
    patch("2048");
    assert!(is_locked("/run/volume"));
    let script = "head -n 1 /dev/vdb; echo written | dd of=/dev/vdb conv=fsync 2>/dev/null";
    assert_eq!(guest.run(script), "container");
    shell(&format!("umount -l {}", pod.path("drive_0")));
    patch("0");
    assert_eq!(shell("head -n 1 /run/volume"), "written\n");
    assert!(!is_locked("/run/volume"), "another pod cannot have it");
}

#[test]
fn kata_starts_a_jailed_pod_swaps_a_volume_in_and_stops_it() {
    with_emulated_host(furnish, |stage| {
        install_for_kata(stage);
        let pod = Pod::new();
        let ((log_path, mut log), (metrics_path, mut metrics)) =
            (pod.fifo("logs.fifo"), pod.fifo("metrics.fifo"));
        let arguments = format!(
            "{DEMAND} root=/dev/vda1 rootflags=data=ordered,errors=remount-ro ro rootfstype=ext4 \
             pci=off reboot=k panic=1 iommu=off net.ifnames=0 random.trust_cpu=on acpi=off \
             8250.nr_uarts=0 agent.log_vport=1025"
        );
        let config = json!({
            "boot-source": {
                "kernel_image_path": pod.mount("/run/kernel", "vmlinux"),
                "initrd_path": pod.mount("/run/initrd", "initrd"),
                "boot_args": arguments,
            },
            "machine-config": {"mem_size_mib": 128, "smt": false, "vcpu_count": 1},
            "vsock": {"guest_cid": 3, "uds_path": "/kata.hvsock", "vsock_id": "root"},
            "logger": {"level": "Error", "log_path": log_path},
            "metrics": {"metrics_path": metrics_path},
            "drives": pod.drives("/run/image"),
            "network-interfaces": [{
                "guest_mac": MAC, "host_dev_name": "tap0_kata", "iface_id": "eth0",
                "rx_rate_limiter": {}, "tx_rate_limiter": {},
            }],
        });
        let config_path = format!("{}/fcConfig.json", pod.folder);
        fs::write(&config_path, format!("{config:#}")).unwrap();
        check_version_as_kata();

        let flags = format!(
            "--id {SANDBOX_ID} --exec-file /run/firecracker --uid 0 --gid 0 --chroot-base-dir /run/vc \
             --daemonize --netns /run/netns/pod -- --config-file {}",
            pod.mount(&config_path, "fcConfig.json")
        );
        let mut jailer = Command::new(&programs().jailer);
        let outcome = Running::spawn(stage, "", jailer.args(flags.split(' '))).wait();
        assert_eq!(outcome.status, Some(0), "{outcome}");
        let api = Api::at(pod.path("run/firecracker.socket"));
        eventually("the guest runs", || {
            let mut error = String::new();
            assert!(log.read_line(&mut error).unwrap_or(0) == 0, "{error}");
            UnixStream::connect(api.socket()).ok()?;
            (api.get("/").ok()["state"] == "Running").then_some(())
        });
        let pid = fs::read_to_string(pod.path("firecracker.pid")).unwrap();
        let pid: u32 = pid.trim().parse().unwrap();
        assert_eq!(status_field(pid, "Name"), "firecracker");
        // Kata does this at once, so the socket must be there as soon as the guest is said to run.
        let guest = Shell::at(pod.path("kata.hvsock"));
        fs::set_permissions(guest.socket(), fs::Permissions::from_mode(0o640)).unwrap();

        assert_eq!(api.get("/randomization").ok()["mode"], "fgkaslr");
        let seen = guest.run(&format!(
            "head -n 1 /dev/vda; cat /sys/block/vdi/size /sys/class/net/eth0/address
             ip address add {GUEST_ADDRESS}/24 dev eth0; ip link set eth0 up
             ping -c 1 -W 600 {HOST_ADDRESS} >/dev/null"
        ));
        assert_eq!(seen, format!("agent\n0\n{MAC}"));
        swap_volume(&pod, &api, &guest);
        let mut line = String::new();
        metrics.read_line(&mut line).unwrap();
        assert_metrics(&line);

        signal(pid, Signal::TERM);
        eventually("it has ended", || UnixStream::connect(api.socket()).err());
        shell(&format!(
            "cd {}; umount -l vmlinux initrd rootfs logs.fifo metrics.fifo fcConfig.json
             cd /; umount -l {}; rm -r {}",
            pod.root, pod.root, pod.folder
        ));
    });
}

fn flintlock_config(stage: &Stage) -> Value {
    let path = |name| stage.path(name);
    let arguments = format!(
        "i8042.nomux console=ttyS0 {DEMAND} reboot=k i8042.dumbkbd panic=1 pci=off i8042.noaux \
         i8042.nopnp ds=nocloud-net;s=http://{MMDS_ADDRESS}/latest/ quiet"
    );
    json!({
        "drives": [{
            "drive_id": "root", "path_on_host": path("root"), "is_root_device": true,
            "is_read_only": false, "cache_type": "Unsafe",
        }],
        "boot-source": {
            "kernel_image_path": path("kernel"), "initrd_path": path("initrd"), "boot_args": arguments,
        },
        "logger": {
            "log_path": path("firecracker.log"), "level": "Debug",
            "show_level": true, "show_log_origin": true,
        },
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 128, "smt": true, "track_dirty_pages": false},
        "metrics": {"metrics_path": path("firecracker.metrics")},
        // flintlock leaves the address out, but the default one is not for tests.
        "mmds-config": {"version": "V1", "network_interfaces": ["eth0"], "ipv4_address": MMDS_ADDRESS},
        "network-interfaces": [{"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": MAC}],
    })
}

#[test]
fn flintlock_starts_a_guest_that_reads_its_metadata_and_deletes_it_with_sighup() {
    const UID: &str = "01HZX3V8Q4T6N2M9K7J5B0C1DE";
    let replay = |stage: &Stage| {
        make_tap("tap0", HOST_ADDRESS);
        drop(Guest::new(stage, "kernel").script(&format!(
            "ip address add {GUEST_ADDRESS}/24 dev eth0; ip link set eth0 up
             ip route add {MMDS_ADDRESS} dev eth0
             seed=$(sed 's/.*;s=\\([^ ]*\\).*/\\1/' /proc/cmdline)
             echo \"metadata=$(wget -q -O - ${{seed}}meta-data)\"
             echo sectors=$(cat /sys/block/vda/size); echo ready=yes; sleep 9999"
        )));
        stage.blank_disk("root", 1);
        stage.write("firecracker.cfg", flintlock_config(stage).to_string());
        let metadata = json!({"latest": {"meta-data": format!("instance_id: {UID}")}});
        stage.write("metadata.json", metadata.to_string());
        stage.write("firecracker.log", "");
        stage.write("firecracker.metrics", "");

        // It has a session of its own, and an input that ends at once.
        let mut command = Command::new("setsid");
        command.arg(&programs().monitor);
        command.args(["--id", UID, "--boot-timer", "--no-api"]);
        command
            .arg("--config-file")
            .arg(stage.path("firecracker.cfg"));
        command.arg("--metadata").arg(stage.path("metadata.json"));
        let mut monitor = Running::spawn(stage, "", &mut command);
        drop(monitor.child.stdin.take());
        monitor.wait_for("ready=yes");

        let read = |name| fs::read_to_string(stage.path(name)).unwrap();
        assert_metrics(read("firecracker.metrics").lines().last().unwrap());
        let log = read("firecracker.log");
        let is_randomized = log.contains("kernel randomization: fgkaslr");
        assert!(is_randomized && log.contains(UID), "{log}");

        signal(monitor.child.id(), Signal::HUP);
        let outcome = monitor.wait();
        assert_eq!(outcome.status, Some(156), "{outcome}");
        assert_eq!(outcome.value("metadata"), format!("instance_id: {UID}"));
        assert_eq!(outcome.value("sectors"), "2048");
    };
    with_kvm(furnish, |stage| with_network(|| replay(stage)));
}
