//! A container: its configuration for the guest, its mounts on the host, and its processes.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use containerd_shim_protos::api::Mount;
use jumpjack_base::lock;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_sandbox::protocol::{ContainerId, POD_SHARE};

use crate::events::Repeats;
use crate::host::share::Share;
use crate::process::Process;
use crate::spec::{Source, Spec, refusal};

pub struct Container {
    pub number: ContainerId,
    pub bundle: String,
    /// With the guest's paths.
    pub spec: Spec,
    /// Its entries of the shared folder.
    pub shares: Vec<String>,
    pub first: Arc<Process>,
    /// Each with its OCI configuration.
    pub execs: Mutex<BTreeMap<String, (Arc<Process>, String)>>,
    pub is_paused: AtomicBool,
    pub oom_kills: Mutex<Repeats>,
    pub _stand_in: Option<StandIn>,
}

impl Container {
    /// An empty `exec` names the first.
    pub fn process(&self, exec: &str) -> Result<Arc<Process>> {
        if exec.is_empty() {
            return Ok(self.first.clone());
        }
        let found = lock(&self.execs).get(exec).map(|it| it.0.clone());
        found.ok_or_else(|| {
            Error::new(format!("there is no process {exec:?}")).with_kind(ErrorKind::NotFound)
        })
    }
}

/// Puts the root and the volumes of `spec` into the shared folder, and has it name them there.
/// Gives the names of their entries.
pub fn share_mounts(
    spec: &mut Spec,
    bundle: &Path,
    root: &[Mount],
    share: &mut Share,
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    match add_mounts(spec, bundle, root, share, &mut names) {
        Ok(()) => Ok(names),
        Err(error) => share.release(&names).and(Err(error)),
    }
}

fn add_mounts(
    spec: &mut Spec,
    bundle: &Path,
    root: &[Mount],
    share: &mut Share,
    names: &mut Vec<String>,
) -> Result<()> {
    let name = match root {
        [] => share.add(&Source {
            path: bundle.join(&spec.root.path),
            is_read_only: spec.root.readonly,
            is_recursive: true,
            follows_mounts: false,
        }),
        [root] => share.add_root(root),
        _ => Err(refusal(
            "a root of several mounts",
            "use the overlayfs snapshotter",
        )),
    };
    let name = name.context(|| "cannot mount the container's root")?;
    let in_guest = |name: &String| Path::new(POD_SHARE).join(name);
    spec.root.path = in_guest(names.push_mut(name));
    spec.translate_mounts(bundle, |source| {
        Ok(in_guest(names.push_mut(share.add(source)?)))
    })
}

/// A thread whose id is a container's pid on the host. containerd names a container's namespaces by
/// its pid, so each needs one of its own, which is in the pod's network.
pub struct StandIn {
    pub pid: u32,
    _alive: mpsc::Sender<()>,
}

impl StandIn {
    pub fn start() -> Result<Self> {
        let ((alive, ended), (tell, told)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().spawn(move || {
            let _ = tell.send(rustix::thread::gettid().as_raw_pid().cast_unsigned());
            let _ = ended.recv();
        })?;
        Ok(Self {
            pid: told.recv().map_err(Error::new)?,
            _alive: alive,
        })
    }
}
