//! The certificate authorities that may vouch for a registry.

use std::fs;
use std::path::Path;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use oci_client::client::{Certificate, CertificateEncoding};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// Docker's folder, which has a folder for each registry.
pub const DOCKER_FOLDER: &str = "/etc/docker/certs.d";

/// The client loads the system's authorities by itself, and panics if there is none.
pub fn check_the_systems() -> Result<()> {
    let found = rustls_native_certs::load_native_certs().certs;
    match RootCertStore::empty().add_parsable_certificates(found) {
        (0, _) => Err(Error::new("this host trusts no certificate authority")
            .with_kind(ErrorKind::NotFound)
            .help(
                "install the package ca-certificates, or correct SSL_CERT_FILE and SSL_CERT_DIR",
            )),
        _ => Ok(()),
    }
}

/// Those in the files `*.crt`. A folder that is missing, or is only root's, has none.
pub fn in_folder(folder: &Path) -> Result<Vec<Certificate>> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut all = Vec::new();
    for path in entries.map(|entry| entry.path()) {
        if path.extension().is_some_and(|it| it == "crt") {
            let found = in_file(&path).context(|| format!("cannot use {path:?}"));
            all.extend(found.help("put a certificate there, as PEM that you may read")?);
        }
    }
    Ok(all)
}

fn in_file(path: &Path) -> Result<Vec<Certificate>> {
    let bytes = fs::read(path)?;
    let text = jumpjack_base::decode_text(&bytes)?;
    let certificate = |der: CertificateDer| Certificate {
        encoding: CertificateEncoding::Der,
        data: der.to_vec(),
    };
    let found = CertificateDer::pem_slice_iter(text.as_bytes()).map(|it| it.map(certificate));
    (found.collect::<Result<Vec<_>, _>>().ok())
        .filter(|found| !found.is_empty())
        .ok_or_else(|| Error::new("it holds no certificate").with_kind(ErrorKind::Invalid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_certificate_of_each_crt_file_counts_and_a_bad_file_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let pem = "-----BEGIN CERTIFICATE-----\r\nAQID\r\n-----END CERTIFICATE-----\r\n";
        write("ca.crt", &format!("\u{feff}{pem}{pem}"));
        write("client.key", "secret");
        let found = in_folder(folder.path()).unwrap();
        let found: Vec<_> = found.into_iter().map(|it| it.data).collect();
        assert_eq!(found, [[1, 2, 3]; 2]);
        write("bad.crt", "<html>");
        let error = in_folder(folder.path()).unwrap_err().to_string();
        assert!(
            error.ends_with("bad.crt\": it holds no certificate"),
            "{error}"
        );
    }
}
