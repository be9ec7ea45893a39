//! What cannot work in a microVM is refused by name, and never left out.

use jumpjack_error::Result;

use super::{Mount, Process, Spec, refusal};

const ANOTHER_RUNTIME: &str = "leave it out, or use another runtime for this one";
/// The file systems that the guest makes by itself.
const GUESTS_OWN: [&str; 7] = [
    "proc", "sysfs", "tmpfs", "devpts", "mqueue", "cgroup", "cgroup2",
];
/// containerd gives these to every container of a host with AppArmor, to guard the host's kernel.
const DEFAULT_PROFILES: [&str; 3] = ["", "unconfined", "cri-containerd.apparmor.d"];

fn refuse_if(is_asked: bool, what: &str) -> Result<()> {
    match is_asked {
        true => Err(refusal(what, ANOTHER_RUNTIME)),
        false => Ok(()),
    }
}

impl Spec {
    pub fn check(&self) -> Result<()> {
        let linux = &self.linux;
        let has = |kind| linux.namespaces.iter().any(|it| it.kind == kind);
        refuse_if(!has("network"), "the host's network (hostNetwork)")?;
        refuse_if(!has("pid"), "the host's processes (hostPID)")?;
        refuse_if(!has("ipc"), "the host's IPC (hostIPC)")?;
        refuse_if(!has("mount"), "the host's mounts")?;
        refuse_if(has("user"), "a user namespace (hostUsers: false)")?;
        if let Some(device) = linux.devices.first() {
            return Err(refusal(
                format_args!("the host's devices, such as {}", device["path"]),
                "leave them out; for privileged containers, set privileged_without_host_devices in containerd's config",
            ));
        }
        for (stage, hooks) in &self.hooks {
            let has_hooks = hooks.as_ref().is_some_and(|it| !it.is_empty());
            refuse_if(
                has_hooks,
                &format!("{stage} hooks, which are the host's programs"),
            )?;
        }
        for field in ["intelRdt", "netDevices", "memoryPolicy"] {
            refuse_if(
                linux.others.get(field).is_some_and(|it| !it.is_null()),
                field,
            )?;
        }
        let listener = linux
            .others
            .get("seccomp")
            .and_then(|it| it["listenerPath"].as_str());
        refuse_if(
            listener.is_some_and(|it| !it.is_empty()),
            "a seccomp listener",
        )?;
        linux.resources.files()?;
        self.mounts.iter().try_for_each(Mount::check)?;
        self.process.check()
    }
}

impl Process {
    pub fn check(&self) -> Result<()> {
        let profile = &self.apparmor_profile;
        let is_own = !DEFAULT_PROFILES.contains(&profile.as_str());
        refuse_if(is_own, &format!("the AppArmor profile {profile:?}"))?;
        let label = &self.selinux_label;
        refuse_if(!label.is_empty(), &format!("the SELinux label {label:?}"))
    }
}

impl Mount {
    fn check(&self) -> Result<()> {
        let refuse = |is_asked, what: &str| {
            refuse_if(is_asked, &format!("{what} on {:?}", self.destination))
        };
        let is_foreign = !self.is_bind() && !GUESTS_OWN.contains(&self.kind.as_str());
        refuse(is_foreign, &format!("a mount of the type {:?}", self.kind))?;
        refuse(
            self.has("rshared") || self.has("shared"),
            "Bidirectional propagation",
        )?;
        refuse(!self.uid_mappings.is_empty(), "a mount with mapped users")
    }
}
