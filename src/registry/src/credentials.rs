//! The credentials that `docker login` and `podman login` have stored.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::{env, fs};

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use jumpjack_base::{decode_text, path_from_env};
use jumpjack_error::{Context, Error, Result};
use oci_client::secrets::RegistryAuth;

use crate::name::DOCKER_HUB;

/// The name under which Docker keeps the credentials for its own registry.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
/// Azure's registries issue identity tokens, and take one as the password of this user.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";
/// The helpers' protocol has no other way to say it.
const HELPER_HAS_NONE: &str = "credentials not found";

/// What to show a registry. It has no `Debug`, so that it reaches no message.
pub struct Credentials {
    pub auth: RegistryAuth,
    /// The file that gave them. A failure matters only if the registry asks for credentials.
    origin: Result<Option<PathBuf>>,
}

impl Credentials {
    /// Those of the first file that has any for `registry`.
    pub fn stored_for(registry: &str) -> Self {
        let mut origin = Ok(None);
        for path in files() {
            match in_file(&path, registry).context(|| format!("cannot use {path:?}")) {
                Ok(Some(auth)) => {
                    let origin = Ok(Some(path));
                    return Self { auth, origin };
                }
                Ok(None) => {}
                Err(error) => origin = origin.and(Err(error)),
            }
        }
        let auth = RegistryAuth::Anonymous;
        Self { auth, origin }
    }

    /// What to say when `registry` denies access. Registries do that for unknown names too.
    pub fn refusal(&self, registry: &str) -> Error {
        let error = match &self.origin {
            Ok(Some(path)) => Error::new(format!(
                "{registry} denies access with the credentials from {path:?}"
            )),
            Ok(None) => Error::new(format!("{registry} denies access without credentials")),
            Err(cause) => (cause.clone()).context(format!("{registry} asks for credentials")),
        };
        error.help(format!(
            "check the image's name, and run `docker login {registry}`"
        ))
    }
}

/// Docker's file, and then Podman's.
fn files() -> impl Iterator<Item = PathBuf> {
    let folder = |variable, in_home| {
        path_from_env(variable).or_else(|| Some(env::home_dir()?.join(in_home)))
    };
    let podmans = |folder: PathBuf| folder.join("containers/auth.json");
    let files = [
        folder("DOCKER_CONFIG", ".docker").map(|it| it.join("config.json")),
        path_from_env("REGISTRY_AUTH_FILE"),
        path_from_env("XDG_RUNTIME_DIR").map(podmans),
        folder("XDG_CONFIG_HOME", ".config").map(podmans),
    ];
    files.into_iter().flatten()
}

fn in_file(path: &Path, registry: &str) -> Result<Option<RegistryAuth>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == NotFound => return Ok(None),
        result => result.help("make it a file that you may read")?,
    };
    let text = decode_text(&bytes)?;
    if text.trim().is_empty() {
        return Ok(None);
    }
    let hubs_key = (registry == DOCKER_HUB).then_some(DOCKER_HUB_KEY);
    let mut keys = hubs_key.into_iter().chain([registry]);
    keys.find_map(|key| under_key(&text, key).transpose())
        .transpose()
}

/// No message repeats the file or a helper's output, since either may hold a secret.
fn under_key(text: &str, key: &str) -> Result<Option<RegistryAuth>> {
    let basic = |user, password| Ok(Some(RegistryAuth::Basic(user, password)));
    let of_helper = |cause: &str| {
        Err(Error::new(cause).help(
            "install or unlock the helper that \"credsStore\" or \"credHelpers\" names there",
        ))
    };
    match docker_credential::get_credential_from_reader(text.as_bytes(), key) {
        Ok(DockerCredential::UsernamePassword(user, password)) => basic(user, password),
        Ok(DockerCredential::IdentityToken(token)) => basic(TOKEN_USER.into(), token),
        Err(Failure::NoCredentialConfigured | Failure::ConfigNotFound) => Ok(None),
        Err(Failure::HelperFailure { stdout, .. }) if stdout.contains(HELPER_HAS_NONE) => Ok(None),
        Err(Failure::HelperFailure { helper, .. }) => of_helper(&format!("{helper} failed")),
        Err(Failure::HelperCommunicationError) => of_helper("its credential helper cannot be run"),
        Err(Failure::MalformedHelperResponse) => of_helper("its helper's answer is malformed"),
        Err(Failure::CredentialDecodingError | Failure::CredentialMismatchError) => {
            Err(Error::new("its entry for this registry is malformed"))
        }
        Err(Failure::ConfigReadError) => {
            Err(Error::new("it is not JSON as Docker writes it").help("correct or remove it"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: impl AsRef<[u8]>, registry: &str) -> Result<Option<RegistryAuth>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        in_file(file.path(), registry)
    }

    fn config(key: &str) -> String {
        format!("{{\n\t\"auths\": {{\"{key}\": {{\"auth\": \"YWRhOmE6Yg==\"}}}}\n}}\n")
    }

    fn ada() -> Result<Option<RegistryAuth>> {
        Ok(Some(RegistryAuth::Basic("ada".into(), "a:b".into())))
    }

    #[test]
    fn a_file_from_windows_reads_as_a_clean_one() {
        let text = format!("\u{feff}{}", config("registry.example")).replace('\n', "\r\n");
        let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(read(text, "registry.example"), ada());
        assert_eq!(read(utf16, "registry.example"), ada());
    }

    #[test]
    fn credentials_are_found_under_each_key_of_their_registry_and_no_other() {
        for (key, registry) in [
            (DOCKER_HUB_KEY, DOCKER_HUB),
            (DOCKER_HUB, DOCKER_HUB),
            ("https://registry.example/v2/", "registry.example"),
        ] {
            assert_eq!(read(config(key), registry), ada());
            assert_eq!(read(config(key), "registry.example:5000"), Ok(None));
        }
        assert_eq!(read("\n", DOCKER_HUB), Ok(None));
    }
}
