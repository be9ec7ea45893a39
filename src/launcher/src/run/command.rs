//! The options for the command: what runs, as whom, where and with which variables.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use jumpjack_image::Settings;
use jumpjack_sandbox::TimeLimit;
use jumpjack_sandbox::protocol::{Process, User};

use super::environment::{EnvironmentOptions, Variable};

const GUEST_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(clap::Args)]
pub struct CommandOptions {
    #[command(flatten)]
    pub environment: EnvironmentOptions,
    /// Whom the command runs as, by name or number [default: the image's user, else root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Where it starts; it is made if need be [default: the image's working folder, else /]
    #[arg(short, long, value_name = "FOLDER")]
    workdir: Option<PathBuf>,
    /// Stop it after this long, such as 30s or 5m, and exit with 124
    #[arg(long, value_name = "TIME")]
    pub timeout: Option<TimeLimit>,
    /// The command and its arguments [default: the image's entry point, else /bin/sh]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl CommandOptions {
    pub fn process(&self, root: &Settings, variables: Vec<Variable>) -> Process {
        let named = |text: &String| (!text.is_empty()).then(|| without_nul(text));
        let user = self.user.clone().or_else(|| named(&root.user));
        // The host's environment stays out of the guest, but for the kind of terminal.
        let mut environment = BTreeMap::from([("PATH".into(), Some(GUEST_PATH.into()))]);
        environment.extend(
            user.is_none()
                .then(|| ("HOME".into(), Some("/root".into()))),
        );
        environment.extend(
            root.environment()
                .map(|it| (it.0.into(), Some(it.1.into()))),
        );
        environment.extend(env::var_os("TERM").map(|kind| ("TERM".into(), Some(kind))));
        environment.extend(variables);
        let set = environment
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)));
        Process {
            command: self.words(root),
            environment: set.collect(),
            user: user.map_or(User::Root, User::Named),
            folder: (self.workdir.clone().map(Into::into))
                .or_else(|| named(&root.working_dir).map(Into::into)),
            ..Process::default()
        }
    }

    fn words(&self, root: &Settings) -> Vec<OsString> {
        // An entry point of one empty word is how an image clears that of its base.
        let entry_point = root.entrypoint.iter().skip_while(|it| it.is_empty());
        let own: Vec<_> = (entry_point.chain(&root.cmd))
            .map(|it| without_nul(it).into())
            .collect();
        let given = [self.command.clone(), own]
            .into_iter()
            .find(|it| !it.is_empty());
        given.unwrap_or_else(|| vec!["/bin/sh".into()])
    }
}

fn without_nul(text: &str) -> String {
    text.replace('\0', "\\0")
}
